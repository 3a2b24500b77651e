"""A running job: its loop, its trials, its finalists, and the timing of the whole model."""
