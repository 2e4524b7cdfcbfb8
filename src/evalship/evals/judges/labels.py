"""NAME.audit.jsonl: outputs that a person has graded, with what the judge made of each."""

from collections.abc import Container, Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.core.errors import UsageError
from evalship.core.files import locked, read_text, refuse_newer, replacing
from evalship.core.jsontext import Json, canonical, encode
from evalship.core.reply import Verdict
from evalship.core.request import Chunk
from evalship.core.settings import Share
from evalship.suite import Suite, namesakes, whole_name

FORMAT = 2  # It adds `conversation`. A label without one is still written as format 1.

Grade = Literal["PASS", "FAIL"]


class Drawn(Struct):
    """How an output was sampled: from the judge's passes or fails, which were `share` of a run."""

    among: Grade
    share: Share


class Label(Struct, kw_only=True, omit_defaults=True):
    """One graded output, with all that the judge saw, so a changed judge can be scored again."""

    format: int
    judge: str  # Blank for a review's label, which any judge can be scored on.
    id: str
    label: Grade | None = None  # The person's grade. None until they give it.
    output: str
    input: Any = None
    expect: Any = None
    vars: Json = {}
    context: tuple[Chunk, ...] = ()
    tool_calls: list[Json] = []
    conversation: str = ""  # The run's turns, tool calls and results, as the judge is shown them.
    drawn: Drawn | None = None
    source: str = ""  # The file that it was imported from.
    verdict: Literal["PASS", "FAIL", "unreadable"] | None = None  # The judge's grade.
    reason: str = ""
    judged_by: str = ""  # The fingerprint of the judge that gave `verdict`.

    @property
    def key(self) -> str:
        return sha256(
            canonical([self.judge, self.id, self.conversation + self.output])
        ).hexdigest()[:16]

    @property
    def disputed(self) -> bool:
        return (self.verdict == "PASS") != (self.label == "PASS")

    def record(self, verdict: Verdict, fingerprint: str) -> None:
        unreadable = verdict.outcome == "judge_unreadable"
        self.verdict = "PASS" if verdict.passed else "unreadable" if unreadable else "FAIL"
        self.reason, self.judged_by = verdict.reason, fingerprint


def labels_path(suite: Suite) -> Path | None:
    """A file with the suite's short name is used only if it can be no other suite's."""
    if suite.path is None:
        return None
    own, short = (suite.folder / f"{it}.audit.jsonl" for it in (whole_name(suite.path), suite.name))
    return short if not own.exists() and short.exists() and not namesakes(suite) else own


def read_labels(path: Path | None) -> list[Label]:
    if path is None or not path.exists():
        return []
    labels = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}:{number}"
        try:
            refuse_newer(line, FORMAT, "this label", where)
            labels.append(msgspec.json.decode(line, type=Label))
        except (msgspec.DecodeError, RecursionError) as error:
            message = f"this is not a label ({error}). Correct the line, or delete it."
            raise UsageError(message, where) from None
    return [label for label in labels if label.label]


def write_labels(path: Path, labels: Iterable[Label]) -> None:
    with replacing(path) as file:
        for label in labels:
            file.write(encode(replace(label, format=FORMAT if label.conversation else 1)) + b"\n")


def save_labels(
    path: Path, labels: Iterable[Label], instead_of: Container[tuple[str, str]] = ()
) -> None:
    """Add or change labels, and remove those with no grade or of these judges and sources."""
    # Read the file again, since a terminal and a browser may both be labelling.
    with locked(path):
        kept = (x for x in read_labels(path) if (x.judge, x.source) not in instead_of)
        merged = {label.key: label for label in (*kept, *labels)}
        write_labels(path, (label for label in merged.values() if label.label))
