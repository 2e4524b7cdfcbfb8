"""The records, errors and storage that every other layer shares.

request, reply, steps, transcript    the records of a request and of a run
scope, outcomes, errors              who is asking, and how a request or a command can end
settings                             the suite keys that the pipeline reads
messages, reasoning, jsontext        Chat JSON, and the text that models read and write
documents, yaml_errors, files        reading users' files
template, patterns, usercode         running users' templates, regular expressions and functions
environment, secrets                 `${NAME}` in settings, and the keys to mask in all output
runtime, greenlets, streams          event loops, threads, forks, stdout and stderr
store                                the home folder and its SQLite files
browsers                             detects requests that other websites send to a local server
intervals                            confidence intervals
"""
