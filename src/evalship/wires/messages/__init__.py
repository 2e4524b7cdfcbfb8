"""Anthropic's Messages API: `client` calls a provider, and `server` answers a caller."""
