"""A suite file and its cases, read and validated."""
