"""The mean of a whole image on a CPU, as in a squeeze-and-excite."""
