"""`evalship import`: turns promptfoo's configs into suites. None of a config's code is run.

command, report               the command, and what it prints
config                        reads a config, and collects notes on what does not carry over
prompts, providers, tests     read those sections of a config
grading, assertions           turn a test's assertions into checks and judges
templates, dialects           translate Nunjucks, JavaScript's regexes and Ajv's schemas
suites                        `import_promptfoo`, which puts it all together and writes the files

This file imports none of them, so that `--help` stays quick.
"""
