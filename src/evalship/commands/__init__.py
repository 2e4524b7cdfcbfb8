"""What all commands share: their options, and where their reports go."""
