"""OpenAI's Chat Completions: `client` calls a provider, and `server` answers a caller."""
