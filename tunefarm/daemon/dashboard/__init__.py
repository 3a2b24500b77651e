"""The dashboard. It only reads; its buttons call the HTTP API."""

from tunefarm.daemon.dashboard.routes import router

__all__ = ["router"]
