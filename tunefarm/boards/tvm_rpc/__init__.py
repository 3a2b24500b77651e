"""TVM's RPC: its handshake, tracker and proxy, and starting the agent on a stock server."""
