"""Compiled loops for penalties."""
