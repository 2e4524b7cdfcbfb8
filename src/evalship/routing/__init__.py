"""`evalship route`: what each way of choosing a model would score, cost and take.

command         the command
survey          asks each model every case once
strategies      scores one strategy against a random split
rules           fits a `when` condition to the cases that need the large model
study           compares the strategies, and reaches a verdict
report, page    the verdict in the terminal and in HTML

This file imports none of them, so that `--help` stays quick.
"""
