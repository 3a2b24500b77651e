"""What code is built for: the limits of GPUs and CPUs, the cross-compiler, and the formats of device code."""
