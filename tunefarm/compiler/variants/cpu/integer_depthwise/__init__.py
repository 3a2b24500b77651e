"""Depthwise convolution of codes."""
