"""What runs on a board: the agent, the C runtime, and a bundle's Python. None of it imports the rest of tunefarm."""
