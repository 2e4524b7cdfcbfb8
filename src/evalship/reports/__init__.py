"""Results as people and CI systems read them.

terminal, jsonfile, junit, markdown, github, html    a format each
summary, verdicts, judges, advice    what they all say of a run, a gate, its judges and a failure
findings, groups                     which cases they list
numbers, text                        how they write it
"""
