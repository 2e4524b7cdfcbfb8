"""What an eval calls: the suite's prompt, a function, an app, a program or a record."""
