"""TVM's own RPC code: its client, which starts the agent on a stock server, and the services that we host."""
