"""The one way to a model: route, cache, provider, guards, escalate, trace."""
