"""Records, errors and interfaces that every other package shares."""
