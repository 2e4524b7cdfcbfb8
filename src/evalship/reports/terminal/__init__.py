"""What each command prints. A page reuses the sentences, which are plain text."""
