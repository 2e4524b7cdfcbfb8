"""The small local models of the `semantic` extra.

embedder  texts as vectors
verifier  whether two questions want the same answer, with `language`, `spelling` and `blindspots`
encoder   what runs them both
"""
