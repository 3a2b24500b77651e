"""What the host and the agent both use: Python 3.6 and its standard library only."""
