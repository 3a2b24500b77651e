"""What runs on a board: Python 3.6 and its standard library only. No host code imports it.

`tunefarm.boards.agent_file` puts these modules into one file. It follows only imports of the form
`from MODULE import NAME`, at a module's top level.
"""
