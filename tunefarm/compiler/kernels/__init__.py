"""The kernels: for each variant, a loop nest and the trace that maps its loops to the hardware."""
