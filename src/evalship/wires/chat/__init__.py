"""OpenAI's Chat Completions: `client` calls a provider, and `server` answers a caller."""

from evalship.wires.chat.client import CLIENT

__all__ = ["CLIENT"]
