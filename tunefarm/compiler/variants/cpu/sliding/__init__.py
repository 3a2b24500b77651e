"""Depthwise convolution and pools."""
