"""Small, independent layers in one launch on a GPU."""
