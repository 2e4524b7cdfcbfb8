"""What a suite's `trace` settings let a trace keep: all masking is done here, before any write."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evalship.core.reply import Verdict
from evalship.core.settings import TraceSettings
from evalship.tracing.chunks import fingerprints
from evalship.tracing.identity import digest, is_personal
from evalship.tracing.masker import Masker, without_values
from evalship.tracing.store import Stored, TraceRow
from evalship.tracing.text import WITHHELD, Snapshot, blank

ROW_BYTES = 1000  # What a request or a step takes in memory, besides its text.
_MASKING_SECONDS = 15.0  # For a batch, so that a user's slow function cannot hold up the exit.
_HELD_BYTES = 8 * 2**20
_LONGEST_NOTE = 2_000


class Unmasked(Struct, gc=False):
    """A new request or step."""

    row: TraceRow
    text: Snapshot | None
    marks: dict[str, str] | None = None  # Of a step's own chunks.

    @property
    def size(self) -> int:
        return ROW_BYTES + len(self.text or b"") + sum(map(len, self.marks or ()))


class TracePolicy:
    def __init__(
        self, settings: TraceSettings, folder: Path, others: "Sequence[TracePolicy]"
    ) -> None:
        """It also masks by the rules of `others`."""
        self.settings, self.text = settings, settings.text
        self.identity = repr((settings, settings.redact and folder))  # Equal for equal policies.
        self.masker: Masker = Masker(settings.redact, folder, [other.masker for other in others])
        self.calls_functions: bool = any(other.calls_functions for other in others) or not all(
            isinstance(rule, str) for rule in settings.redact
        )
        # With `text: failures`, the latest successes wait in memory in case their trace fails or is
        # flagged. They are kept by their trace id, or a lone request by its own.
        self.held: OrderedDict[str, list[Unmasked]] = OrderedDict()
        self._held_bytes = 0
        # Requests wait for the writer while this count of masked texts grows. It stays at 0 with
        # users' functions, which may be too slow to wait for.
        self.progress = 0

    def keeps_text(self, outcome: str) -> bool:
        return self.text == "all" or (self.text == "failures" and outcome != "ok")

    def snapshot(self, take: Callable[..., Snapshot], *of: Any) -> Snapshot | None:
        if self.text == "none":
            return None
        try:
            return take(*of, self.settings.chunks)
        except Exception:  # Such as a lone surrogate or a circular value. Only the text is lost.
            return blank(WITHHELD)

    def masked(self, entries: Iterable[Unmasked], *, holds: bool = True) -> list[Stored]:
        """Each as it is to be stored. Without `holds`, a success's text is kept too."""
        deadline = time.monotonic() + _MASKING_SECONDS
        holds = holds and self.text == "failures"
        private: defaultdict[str, dict[str, str]] = defaultdict(dict)  # Values, by trace.
        stored: list[Stored] = []
        for entry in entries:
            row, text = entry.row, None
            if row.trace or type(row.user) is str or type(row.session) is str:
                row = self._masked_facts(row, entry.marks)
            # A step that failed is not a failure by itself, since its run may go on.
            if holds and (row.outcome == "ok" or (row.trace and not row.is_request)):
                self._hold(entry)
            elif entry.text and time.monotonic() > deadline:
                text = blank(WITHHELD).decode()
            elif entry.text:
                text = self.masker.snapshot(entry.text, private[row.trace] if row.trace else None)
                self.progress += not self.calls_functions
            stored.append((row, text))
        for at, (row, text) in enumerate(stored if any(private.values()) else ()):
            if text and (values := private.get(row.trace)):
                stored[at] = row, without_values(text, values)
        return stored

    def note(self, text: str) -> str:
        return self.masker.text(text)[:_LONGEST_NOTE].encode(errors="replace").decode()

    def verdict(self, verdict: Verdict) -> Verdict:
        # A reason may quote the reply, so it is kept only where the reply is.
        is_kept = self.keeps_text("ok" if verdict.passed else "failed")
        return replace(verdict, reason=self.note(verdict.reason) if is_kept else "")

    def _masked_facts(self, row: TraceRow, marks: dict[str, str] | None) -> TraceRow:
        row = replace(row, user=self._stored_id(row.user), session=self._stored_id(row.session))
        if row.trace and not row.is_request:
            row.model, row.suite = self.masker.text(row.model), self.masker.text(row.suite)
        if row.results:
            row.results = tuple(replace(it, tool=self.masker.text(it.tool)) for it in row.results)
        if row.kind == "tool":
            row.call_id = row.call_id and self.masker.call_id(row.call_id)
        if marks and self.text != "none" and not self.settings.chunks:
            row.fingerprints = tuple(fingerprints(marks, self.masker.text))
        return row

    def _stored_id(self, id: object) -> object:
        return digest(id) if isinstance(id, str) and is_personal(id, self.masker) else id

    def _hold(self, entry: Unmasked) -> None:
        self.held.setdefault(entry.row.trace or entry.row.id, []).append(entry)
        self._held_bytes += entry.size
        while self._held_bytes > _HELD_BYTES and self.held:
            self._held_bytes -= sum(one.size for one in self.held.popitem(last=False)[1])
