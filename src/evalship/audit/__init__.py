"""`evalship audit`: people label outputs, to learn how far a judge can be believed.

command         the command
session         samples outputs, saves labels and scores judges, here and for the viewer
labelling       the labelling tool's records and rules, which `review` shares
terminal        that tool in a terminal, one key for each output
blind           an audit, as that tool shows it
label_import    reads labels that were made elsewhere
report          how each judge did

This file imports none of them, so that `--help` stays quick.
"""
