"""The semantic cache: answering a question with the reply to an earlier one that means the same."""
