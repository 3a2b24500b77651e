"""The SQLite database of a results folder."""
