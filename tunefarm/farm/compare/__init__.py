"""A job's model against other engines, on one board."""
