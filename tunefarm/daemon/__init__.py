"""The long-running service: job dispatch and the HTTP API."""
