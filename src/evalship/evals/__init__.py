"""Running cases, and deciding what the results mean."""
