"""Golden cases, from files as people keep them.

sources        which files, and which reader each needs
delimited      CSV and TSV      ┐ through tables, which finds the header
workbook       Excel            ┘
records        JSON, JSONL, YAML and cases inline
columns        which column is which field, decided once for each set of names
fields         a row's values as a Case, and its id
append         new cases at the end of any of them
"""

from evalship.suite.cases.attachments import attach
from evalship.suite.cases.chunks import plain_chunks, to_chunks
from evalship.suite.cases.sources import case_files, read_cases

__all__ = ["attach", "case_files", "plain_chunks", "read_cases", "to_chunks"]
