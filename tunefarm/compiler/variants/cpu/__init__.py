"""Variants for CPUs."""
