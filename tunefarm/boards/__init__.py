"""Reaching boards: TVM's tracker, the two kinds of server, and board profiles."""
