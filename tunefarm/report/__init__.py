"""Data frames, figures and the HTML report."""
