"""3×3 convolution of codes by Winograd's method, exactly."""
