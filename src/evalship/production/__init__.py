"""`evalship traces`, `failures` and `promote`: from a bad reply to a golden case."""
