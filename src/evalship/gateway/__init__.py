"""The HTTP front door: OpenAI's and Anthropic's APIs over the suites' own pipeline."""
