"""What runs on a board: Python 3.6 and its standard library only.

`tunefarm.boards.agent_file` joins these modules into one file, so their top-level names must all differ, and they
import one another, and the few that they share with a bundle, only as `from MODULE import NAME`.
"""
