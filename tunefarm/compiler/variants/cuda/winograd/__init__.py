"""3×3 convolution by Winograd's method."""
