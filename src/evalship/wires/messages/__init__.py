"""Anthropic's Messages API: `client` calls a provider, and `server` answers a caller."""

from evalship.wires.messages.client import CLIENT

__all__ = ["CLIENT"]
