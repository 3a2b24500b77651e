"""Convolution as a matrix product through shared memory."""
