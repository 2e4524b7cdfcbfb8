"""OpenAI's Responses API: `client` calls a provider, and `server` answers a caller."""
