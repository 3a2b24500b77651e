"""Small, independent layers in one launch of a CPU's threads."""
