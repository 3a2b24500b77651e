"""What figures and pages show, as frames, numbers and verdicts. Nothing here draws."""
