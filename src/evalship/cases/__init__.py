"""Golden cases, read from the files that people keep them in.

`read_cases` yields each `Case` that a suite's `cases` names. It works in these steps:

    sources                      finds the files
    tables, workbook, records    read rows from CSV, from Excel, and from JSON or YAML
    columns                      decides which column is which field
    fields                       makes a Case of each row, and gives it an id
    scripts                      reads the turns of a scripted conversation
    conversations, inference     handle the layouts of fine-tuning files and of other tools

`needs` says what a suite needs from a case, and why one lacks it. `inserts` writes new cases.
"""

from evalship.cases.case import Attachment, Case, Turn, attach, chunks_as_data, to_chunks
from evalship.cases.columns import ALIASES, FIELDS, INPUT_NAMES, Columns, Row, snake_case
from evalship.cases.fields import other_variables, to_cases
from evalship.cases.needs import Needs, diagnose, lacks_header, source_of_expect
from evalship.cases.records import JsonText
from evalship.cases.scripts import MOST_TURNS
from evalship.cases.sources import READERS, case_files, read_cases, source_rows
from evalship.cases.tables import NO_HEADER

__all__ = [
    "ALIASES",
    "FIELDS",
    "INPUT_NAMES",
    "MOST_TURNS",
    "NO_HEADER",
    "READERS",
    "Attachment",
    "Case",
    "Columns",
    "JsonText",
    "Needs",
    "Row",
    "Turn",
    "attach",
    "case_files",
    "chunks_as_data",
    "diagnose",
    "lacks_header",
    "other_variables",
    "read_cases",
    "snake_case",
    "source_of_expect",
    "source_rows",
    "to_cases",
    "to_chunks",
]
