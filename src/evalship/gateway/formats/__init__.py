"""The APIs that callers speak. Each module turns its requests into Chat JSON and replies back."""
