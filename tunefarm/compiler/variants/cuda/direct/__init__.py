"""Convolution in registers alone."""
