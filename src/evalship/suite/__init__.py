"""A suite file and its cases, read and validated.

load, suite                  finding a suite, and all that it says
settings, validate, sources  its keys, their types, and the file that each came from
prompt, case, cases          its messages and its golden cases
document, spelling           YAML as it was typed, with the line of each part
slips, yamltext              explaining YAML, and writing it
files, depth                 the bounds on what is read
promptfoo                    another tool's configs as suites
"""
