"""A running job: its phases, its trials, its contests, and the timing of the whole model."""
