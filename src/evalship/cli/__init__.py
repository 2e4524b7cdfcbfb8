"""The command line. `main` lists every command and its module.

A feature's commands are in its own package, such as `audit.command` or `production.traces`.
"""
