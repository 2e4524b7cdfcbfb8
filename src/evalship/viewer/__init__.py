"""`evalship view`: the store, in a browser on this machine."""
