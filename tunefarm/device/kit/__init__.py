"""The hardware check, as it runs: from a kit's own `run.py` on Python 3.6, or from `tunefarm doctor --full`."""
