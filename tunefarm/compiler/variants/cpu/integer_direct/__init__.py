"""Convolution of codes as a register-tiled product of integers."""
