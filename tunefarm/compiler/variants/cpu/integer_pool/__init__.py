"""Pools of codes."""
