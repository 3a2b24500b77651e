"""What a user asks of a job: submit, run, pause, resume, export. Also `doctor`."""
