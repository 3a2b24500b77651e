"""Convolution as a register-tiled matrix product."""
