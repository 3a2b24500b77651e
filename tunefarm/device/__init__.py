"""What runs on a board, and the host code that packages it."""
