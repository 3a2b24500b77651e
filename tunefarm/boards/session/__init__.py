"""Leasing one board and talking to it."""
