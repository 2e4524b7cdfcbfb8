"""Judges: what one is asked, how its reply is read, and sampling production with it."""
