"""What an eval calls: the suite's prompt, a function, an HTTP app, a program or saved outputs."""
