"""Copies and generic tasks."""
