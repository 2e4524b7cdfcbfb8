"""`evalship import`: promptfoo's configs as suites. None of a config's code is run."""
