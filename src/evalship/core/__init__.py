"""The records, errors and storage that every other layer shares.

request, reply, steps, transcript    the records of a request and of a run
linking, history, dialogue           one tree of steps, from any source, read as a conversation
scope, outcomes, errors              who is asking, and how a request or a command can end
settings                             the suite keys that the pipeline reads
messages, reasoning, jsontext        Chat JSON, and the text that models read and write
documents, yaml_errors, files        reading users' files
template, patterns, usercode         running users' templates, regular expressions and functions
traffic, program, imports            watching an app under test for calls that have no step
environment, secrets                 `${NAME}` in settings, and the keys to mask in all output
runtime, background, greenlets       event loops, threads and forks
store, streams                       the home folder and its SQLite files; stdout and stderr
listener, authorization, browsers    a server's socket, and who a request came from
intervals, sequential                confidence intervals, and a test that may be repeated
"""
