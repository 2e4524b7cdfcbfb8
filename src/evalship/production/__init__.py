"""`evalship failures`, `traces` and `promote`: from a bad reply in production to a golden case.

failures, traces, promote          the commands
erasure                            `traces --erase`
location                           finds the database that the suites name
filters                            the options that `failures` and `traces` share
no_match                           says which filter left a list or a report empty
summary                            all that is said of a period, from the next two lines
totals, changes                    add up its traces, and compare them with the period before
incidents                          failovers, failing tools, changed models, lost traces
promotion, replay                  turn traces into cases, up to a turn of the user's
requests, comparison               pick a period's real requests, and ask them of two suites
failures_report, failures_page     a summary in the terminal and in HTML
traces_report                      traces in the terminal and in JSON

This file imports none of them, so that a command's `--help` stays quick.
"""
