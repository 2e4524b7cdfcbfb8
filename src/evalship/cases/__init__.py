"""Golden cases, from files as people keep them."""

from evalship.cases.case import Attachment, Case, attach, plain_chunks, to_chunks
from evalship.cases.columns import ALIASES, ASKED, FIELDS, Columns, Needs, Row, plain
from evalship.cases.diagnosis import diagnose, lacks_header, source_of_expect
from evalship.cases.fields import to_cases
from evalship.cases.records import JsonText
from evalship.cases.sources import READERS, case_files, read_cases, source_rows
from evalship.cases.tables import NO_HEADER

__all__ = [
    "ALIASES",
    "ASKED",
    "FIELDS",
    "NO_HEADER",
    "READERS",
    "Attachment",
    "Case",
    "Columns",
    "JsonText",
    "Needs",
    "Row",
    "attach",
    "case_files",
    "diagnose",
    "lacks_header",
    "plain",
    "plain_chunks",
    "read_cases",
    "source_of_expect",
    "source_rows",
    "to_cases",
    "to_chunks",
]
