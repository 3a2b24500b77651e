"""Variants for NVIDIA GPUs."""
