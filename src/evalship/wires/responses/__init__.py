"""OpenAI's Responses API: `client` calls a provider, and `server` answers a caller."""

from evalship.wires.responses.client import CLIENT

__all__ = ["CLIENT"]
