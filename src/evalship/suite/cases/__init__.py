"""Golden cases, from files as people keep them.

sources        which files, and which reader each needs
delimited      CSV and TSV      ┐ through tables, which finds the header
workbook       Excel            ┘
jsonfiles      JSON and JSONL
records        YAML, and cases inline or from Python
columns        which column is which field, decided once for each set of names
fields         a row's values as a Case, and its id
cells          lists and objects that are written as text
conversations  the answer at the end of a fine-tuning example
needs, inference       what the suite takes from a case, and other tools' names for that
diagnosis      the `columns` line for a file that lacks a field
chunks, attachments    its context and its files
append, inserts        new cases at the end of a file, in that file's style
"""

from evalship.suite.cases.attachments import attach
from evalship.suite.cases.chunks import plain_chunks, to_chunks
from evalship.suite.cases.sources import case_files, read_cases

__all__ = ["attach", "case_files", "plain_chunks", "read_cases", "to_chunks"]
