"""The records, errors and storage that every other layer shares."""
