"""Each API's requests, replies and errors, to and from OpenAI's Chat JSON."""
