"""Adding cases to the end of a suite's file of cases, without changing the rest of it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from evalship.cases import (
    READERS,
    Case,
    Columns,
    Row,
    case_files,
    chunks_as_data,
    source_rows,
    to_cases,
    to_chunks,
)
from evalship.cases.case import locate
from evalship.cases.inserts import INSERTS, as_records, into_yaml_list
from evalship.core.documents import Document, to_yaml
from evalship.core.errors import UsageError
from evalship.core.files import display_path, locked, read_text, reading, replacing
from evalship.core.jsontext import Json, as_text, canonical
from evalship.suite.load import load_suite
from evalship.suite.suite import Suite


class Appended(Struct):
    case: Case  # As the suite now reads it. `where` is its file and line.
    is_new: bool  # False if the suite already had this case.
    is_filled: bool = False  # It had the case with a blank `expect`, which was filled in.


def append_cases(
    suite: Suite,
    cases: Sequence[Json],
    *,
    removing: Sequence[Json] = (),
    strict: bool = False,
) -> list[Appended]:
    """Add cases to the last entry of the suite's `cases`: all of them, or on an error none.

    Each is a mapping of `input`, `expect`, `vars`, `context`, `tags`, `id` and `output`, all
    optional. A table takes the last three only if it has their columns, and `output` is only for a
    suite whose target is `recorded`. One result comes back for each case, in order.

    `removing` are cases that an earlier call added, which are taken out first. With `strict`, it is
    an error if the suite already has a case with another `expect`.
    """
    wanted = [_tidy(case, suite) for case in cases]
    destination = _Destination(_with_cases_file(suite))
    with locked(destination.path):
        with reading(destination.path):
            before = after = destination.path.read_bytes()
        for case in removing:
            after = destination.without(after, _tidy(case, suite))
        known = _ExistingCases(wanted, destination.cases(after))
        new: dict[int, Json] = {}
        filled: set[int] = set()
        for index, case in enumerate(wanted):
            found = known.find(case)
            if found is None:
                new[index] = case
                known.add(_as_case(case))
            elif found.expect is None and (changed := destination.filled(after, case, found)):
                after = changed
                filled.add(index)
            elif strict and "expect" in case and as_text(found.expect) != as_text(case["expect"]):
                message = f"this is already a case, with another expect, at {found.where}."
                raise UsageError(f"{message} Edit it there.")
        if new:
            after = destination.extended(after, [*new.values()])
        if after != before:
            with replacing(destination.path) as file:
                file.write(after)
                if destination.path.read_bytes() != before:
                    raise UsageError(
                        "this file has just changed. Try again.", display_path(destination.path)
                    )
            known = _ExistingCases(wanted, destination.cases(after))
    return [
        Appended(known.find(case) or _as_case(case), index in new, index in filled)
        for index, case in enumerate(wanted)
    ]


def find_cases(suite: Suite, cases: Sequence[Json]) -> list[tuple[Case, Case | None]]:
    """Each case as `append_cases` would add it, and the suite's own if it already has one."""
    wanted = [_tidy(case, suite) for case in cases]
    known = _ExistingCases(wanted, ())
    if has_cases_file(suite):
        destination = _Destination(suite)
        with reading(destination.path):
            known = _ExistingCases(wanted, destination.cases(destination.path.read_bytes()))
    return [(_as_case(case), known.find(case)) for case in wanted]


def write_the_rest(
    write: Callable[[list[int]], object], places: list[int]
) -> Iterator[tuple[int, UsageError]]:
    """Write them together. If that fails, halve them until each one at fault is found."""
    try:
        if places:
            write(places)
    except UsageError as error:
        if len(places) == 1:
            yield places[0], error
        else:
            yield from write_the_rest(write, places[: len(places) // 2])
            yield from write_the_rest(write, places[len(places) // 2 :])


def has_cases_file(suite: Suite) -> bool:
    """False for a new suite, which has no `cases`, or names one file that is yet to be made."""
    source = suite.settings.cases
    if isinstance(source, str) and re.fullmatch(r"[^*?#\0\n]+", source):
        path = locate(source, suite.sources.folder("cases"))
        return path.suffix.lower() not in READERS or os.path.lexists(path)
    return source is not None


def _with_cases_file(suite: Suite) -> Suite:
    """The suite, after making an empty file of cases and naming it in the suite, if need be."""
    if has_cases_file(suite) or not (path := suite.path):
        return suite
    with locked(path):
        suite = load_suite(path)  # An earlier call may have named one.
        if "cases" not in suite.sources.data:
            text = read_text(path)
            end = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
            line = to_yaml({"cases": f"{suite.name}.jsonl"}).strip()
            added = ("" if text.endswith("\n") else end) + line + end
            with suppress(UsageError):  # A suite in braces cannot take another line.
                Document(text + added, path).node("cases")
                with replacing(path) as file:
                    file.write(path.read_bytes() + added.encode())
            suite = load_suite(path)
        if isinstance(name := suite.settings.cases, str) and not has_cases_file(suite):
            with replacing(suite.sources.folder("cases") / name):
                pass
    return suite


def _tidy(case: Json, suite: Suite) -> Json:
    """A case as plain data, without blanks or variables that the suite or the input already has."""
    input = case.get("input")
    given = suite.settings.vars | (input if isinstance(input, dict) else {})
    own = {k: v for k, v in (case.get("vars") or {}).items() if k not in given or given[k] != v}
    context = chunks_as_data(to_chunks(case.get("context")))
    tidy = {**case, "vars": own or None, "context": context or None}
    tidy["tags"] = list(case.get("tags") or ()) or None
    return {key: to_builtins(value) for key, value in tidy.items() if value is not None}


def _as_case(case: Json) -> Case:
    context = to_chunks(case.get("context"))
    return Case(
        case.get("id", ""), case.get("input"), case.get("expect"), case.get("vars", {}), context
    )


def _inputs_as_text(case: Case) -> tuple[str, dict[str, str]]:
    """A case's input and variables as text, which is all that a table keeps of them."""

    def text(value: Any) -> str:
        value = canonical(value).decode() if isinstance(value, dict | list) else as_text(value)
        return str(value).replace("\r\n", "\n")

    spread = isinstance(case.input, dict)
    variables = case.vars | case.input if spread else case.vars
    return "" if spread else text(case.input), {k: text(v) for k, v in variables.items()}


def _covers(case: Case, other: Case) -> bool:
    """Whether `case` asks all that `other` does. It may have more columns, such as notes."""
    input, variables = _inputs_as_text(case)
    other_input, other_variables = _inputs_as_text(other)
    return (
        input == other_input
        and all(variables.get(name, "") == value for name, value in other_variables.items())
        and other.context in ((), case.context)
    )


def _reads_back(case: Case, wanted: Json) -> bool:
    meant = _as_case(wanted)
    return _covers(case, meant) and as_text(case.expect) == as_text(meant.expect)


class _ExistingCases:
    """An index of the suite's cases, to find out whether a new case is already there."""

    def __init__(self, wanted: list[Json], cases: Iterable[Case]) -> None:
        self._by_input: dict[str, list[Case]] = {
            _inputs_as_text(_as_case(it))[0]: [] for it in wanted
        }
        self._by_id: dict[str, Case] = {}
        for case in cases:
            self.add(case)

    def add(self, case: Case) -> None:
        self._by_input.get(_inputs_as_text(case)[0], []).append(case)
        self._by_id[case.id] = case

    def find(self, wanted: Json) -> Case | None:
        case = _as_case(wanted)
        same = (it for it in self._by_input[_inputs_as_text(case)[0]] if _covers(it, case))
        return next(same, self._by_id.get(case.id) if case.id else None)


class _Destination:
    """The file that takes new cases: the last that `cases` names, or the suite that lists them."""

    def __init__(self, suite: Suite) -> None:
        settings = suite.settings
        self.folder = suite.sources.folder("cases")
        scripted = suite.needs.scripted
        self.columns = Columns(settings.columns, suite.recorded, lambda _: False, scripted=scripted)
        self.needs = suite.needs
        self.source = settings.cases
        self.document = document = suite.sources.document("cases")
        last = self.source[-1:] if isinstance(self.source, list) else [self.source]
        with suite.errors_at("cases"):
            files = case_files(last, self.folder)
            self.is_inline = not files
            if files:
                self.path = files[-1]
            elif document and isinstance(self.source, list):
                self.path = document.path
            else:
                raise UsageError(
                    'there is nowhere to add a case. Write "cases: []" or name a file.'
                )
        if files and self.path.suffix.lower() not in READERS:
            raise UsageError(
                "a workbook cannot be changed without rewriting all of it. Create an empty "
                "promoted.jsonl, and list it last in the suite's `cases`.",
                display_path(self.path),
            )

    def cases(self, content: bytes) -> Iterator[Case]:
        """All the suite's cases. `content` is what this file holds now."""
        if self.is_inline:
            return to_cases(self._inline_rows(content), self.folder, self.needs)
        cases = to_cases(self._rows(self.source), self.folder, self.needs)
        if content == self.path.read_bytes():
            return cases
        here = f"{display_path(self.path)}:"
        return chain((it for it in cases if not it.where.startswith(here)), self._read(content))

    def without(self, content: bytes, case: Json) -> bytes:
        """The content without a case that `extended` added, unless it is gone already."""
        was = self._read(content)
        if not (found := _ExistingCases([case], was).find(case)):
            return content
        rest = [it for it in was if it is not found]
        text = re.escape(self._insert(content, [case])[1].strip(b", \r\n"))
        # It has a line of its own, or a comma before or after it, or is alone in brackets.
        for shape in (rb",\s*%b", rb"%b,\s*", rb"(?m)^ *%b(?:\r?\n|\r|\Z)", rb"%b"):
            for match in re.finditer(shape % text, content):
                after = content[: match.start()] + content[match.end() :]
                with suppress(UsageError):
                    if self._read(after) == rest:
                        return after
        raise UsageError(
            f"its case has been edited in {display_path(self.path)}. Change or delete it there."
        )

    def extended(self, content: bytes, cases: list[Json]) -> bytes:
        """The file's content with these cases added."""
        rest, insert = self._insert(content, cases)
        after = content.removesuffix(rest) + insert + rest
        self._verify(content, after, cases)
        return after

    def filled(self, content: bytes, case: Json, found: Case) -> bytes | None:
        """The content with the blank `expect` of `found` filled in. None if it has been edited."""
        if "expect" not in case:
            return None
        if "id" in case:
            case = case | {"id": found.id}  # It may have been added from another trace.
        blank = {key: value for key, value in case.items() if key != "expect"}
        with suppress(UsageError, OSError):
            old, new = (self._insert(content, [it])[1].rstrip(b"\r\n") for it in (blank, case))
            # The separator before a case depends on its position, so it is not compared.
            head, there, tail = content.rpartition(old.lstrip(b", \r\n"))
            after = head + new.lstrip(b", \r\n") + tail
            was, now = self._read(content), self._read(after if there else content)
            changed = [it for it, before in zip(now, was, strict=False) if it != before]
            if len(now) == len(was) and len(changed) == 1 and _reads_back(changed[0], case):
                return after
        return None

    def _insert(self, content: bytes, cases: list[Json]) -> tuple[bytes, bytes]:
        """The bytes after the point of insertion, and the bytes to insert."""
        with reading(self.path):
            text = content.decode("utf-8-sig")
        try:
            if self.is_inline:
                records = as_records(cases, self._inline_rows(content), self.columns)
                at, insert = into_yaml_list(text, Document(text, self.path).node("cases"), records)
            else:
                reader = READERS[self.path.suffix.lower()]
                at, insert = INSERTS[reader](self.path, text, cases, self.columns)
        except UsageError as error:
            raise error.at(display_path(self.path)) from None
        return text[at:].encode(), insert.encode()

    def _verify(self, before: bytes, after: bytes, wanted: list[Json]) -> None:
        failure = UsageError(
            "the new cases would not read back as they are, so nothing was changed. End this "
            "file with a new line, or list an empty promoted.jsonl last in the suite's `cases`.",
            display_path(self.path),
        )
        try:
            old, new = self._read(before), self._read(after)
        except UsageError as error:
            raise failure from error
        except OSError as error:
            message = f"no room for a trial copy, so nothing was changed: {error.strerror}."
            raise UsageError(message, display_path(self.path)) from error
        kept, added = new[: len(old)], new[len(old) :]
        if kept != old or len(added) != len(wanted) or not all(map(_reads_back, added, wanted)):
            raise failure

    def _read(self, content: bytes) -> list[Case]:
        """The cases that this content holds, without `where`, since an edit moves lines."""
        if self.is_inline:
            return [replace(case, where="") for case in self.cases(content)]
        with TemporaryDirectory() as scratch:
            copy = Path(scratch, self.path.name)
            copy.write_bytes(content)
            cases = to_cases(self._rows(copy), self.folder, self.needs)
            return [replace(case, where="") for case in cases]

    def _rows(self, source: Any) -> Iterator[Row]:
        return source_rows(source, self.folder, self.columns, self.document)

    def _inline_rows(self, content: bytes) -> Iterator[Row]:
        document = Document(content.decode("utf-8-sig"), self.path)
        return source_rows(document.node("cases").value, self.folder, self.columns, document)
