"""The dashboard. It only reads; its buttons call the HTTP API."""
