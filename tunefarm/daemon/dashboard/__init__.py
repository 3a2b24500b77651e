"""The dashboard. It only reads; its buttons call the HTTP API."""

from tunefarm.daemon.dashboard.routes import ASSETS, router, signed_out_page

__all__ = ["ASSETS", "router", "signed_out_page"]
