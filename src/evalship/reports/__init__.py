"""Results as people and CI systems read them.

report                       the Report, which every format reads
example, timeline            its blocks for one case, and for a case's or a trace's run
causes                       groups failures by what they share
builders/                    make the Report of a run, a gate, a baseline or a comparison
terminal, github, FORMATS    one module for each format
advice, judges               sentences that other commands' reports use too
numbers, text, marks         how figures, users' text and diffs are written

This file imports none of them, because `--help` reads FORMATS.
"""

# Each option that writes a report to a file, with its module and its help. The module has a
# function `render(reports)`, which returns text or bytes, whole or in pieces.
FORMATS = {
    "json": ("jsonfile", "write the results as JSON; - is stdout"),
    "junit": ("junit", "write a JUnit XML report"),
    "markdown": ("markdown", "write a report that fits a pull-request comment"),
    "html": ("html", "write a report as one page that works offline"),
}
