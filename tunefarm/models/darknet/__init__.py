"""Darknet cfg and weights files."""
