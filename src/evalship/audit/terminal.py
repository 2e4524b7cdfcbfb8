"""Labelling in a terminal, with one key for each output."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from select import select
from textwrap import wrap

from evalship.audit.labelling import (
    PAUSE_SECONDS,
    Card,
    Labelling,
    Mark,
    OutputRow,
    next_waiting,
    to_undo,
)
from evalship.core.errors import UsageError
from evalship.reports.text import columns, harmless, line, opening, paint, table, visible

# "\x04" is Ctrl-D, and "" means that the terminal was closed.
_SYNONYMS = {"y": "p", "n": "f", "\x04": "q", "": "q"}


def label_in_terminal(labelling: Labelling, *, from_list: bool = False) -> None:
    """Show each waiting output and save its label, until none is left or the user stops."""
    if not sys.stdin.isatty():
        raise UsageError("labelling needs a terminal. Without one, use `evalship view`.")
    entries = labelling.entries()
    key = _pick_entry(entries) if from_list else next_waiting(entries)
    screen = _Screen(labelling)
    try:
        with _single_keys():
            while key:
                key = screen.show(key)
    finally:
        print()


class _Screen:
    def __init__(self, labelling: Labelling) -> None:
        self._labelling = labelling
        self._last = ""  # The output that was labelled last.
        self._pause = 0.0  # How long to ignore keys before the next one is asked for.
        self._drafts: dict[str, str] = {}  # Corrections that were refused or undone, by output.

    def show(self, key: str) -> str:
        """Show an output, and act on keys until one leads away. Returns the next output, or ""."""
        entries = self._labelling.entries()
        number, entry = next((at, one) for at, one in enumerate(entries, 1) if one.key == key)
        card, decision = self._labelling.card(key), entry.decision
        print(*_card_lines(card, f"{number:,} of {len(entries):,}", decision), sep="\n")
        while True:
            pressed = self._ask_key()
            choice = next((one for one in self._labelling.choices if one.key == pressed), None)
            if pressed in ("q", "s"):
                return next_waiting(entries, key) if pressed == "s" else ""
            if pressed == "l":
                return _pick_entry(entries) or key
            if pressed == "u":
                return self._undo(entries) or key
            if choice is None:
                note = _read_line("Note: ", decision.note)
                if note is not None and self._save(key, decision._replace(note=note)):
                    decision = decision._replace(note=note)
                continue
            expect = ""
            if choice.asks_for_answer:
                draft = self._drafts.get(key) or decision.expect or card.draft
                if not (expect := _ask_answer(self._labelling.answers, draft)):
                    continue
                self._drafts[key] = expect
            if self._save(key, Mark(choice.verdict, expect, decision.note)):
                print(paint(f"Saved: {_summary(Mark(choice.verdict, expect))}", "green"))
                self._last = key
                return next_waiting(entries, "" if decision.verdict else key)

    def _ask_key(self) -> str:
        keys = {choice.key: choice.text for choice in self._labelling.choices}
        keys |= {"a": "add a note"} if self._labelling.takes_notes else {}
        keys |= {"s": "skip", "u": "undo", "l": "list", "q": "stop"}
        # The keys are offered only once they count.
        _ignore_keys(self._pause)
        self._pause = 0.0
        offered = "  ".join(f"[{key}]\0{text.replace(' ', chr(0))}" for key, text in keys.items())
        print("\n".join(wrap(offered, columns() - 2)).replace("\0", " "), end=" ", flush=True)
        while (pressed := _SYNONYMS.get(key := _read_key().lower(), key)) not in keys:
            pass
        print()
        return pressed

    def _save(self, key: str, decision: Mark) -> bool:
        try:
            self._labelling.save(key, decision)
        except UsageError as refusal:
            print(paint(f"Not saved: {harmless(str(refusal))}", "red"))
            return False
        self._pause = PAUSE_SECONDS
        return True

    def _undo(self, entries: Sequence[OutputRow]) -> str:
        entry = to_undo(entries, self._last)
        if entry is None:
            print("There is nothing to undo.")
        elif self._save(entry.key, Mark(note=entry.decision.note)):
            print(f"Undone: {_summary(entry.decision)}")
            self._drafts[entry.key] = entry.decision.expect
            return entry.key
        return ""


def _pick_entry(entries: Sequence[OutputRow]) -> str:
    """List the labels, and return the key of the one to change, or ""."""
    labelled = {str(at): one for at, one in enumerate(entries, 1) if one.decision.verdict}
    if not labelled:
        print("Nothing has a label yet.")
        return ""
    width = (columns() - 14) // 3
    rows = [
        [number, *(opening(text, width) for text in (x.input, x.output, _summary(x.decision)))]
        for number, x in labelled.items()
    ]
    print("", *table([["", "input", "output", "label"], *rows], ">"), sep="\n")
    while number := _read_line("The number of the one to change, or Enter for none: "):
        if number in labelled:
            return labelled[number].key
    return ""


def _ask_answer(answers: Sequence[str], draft: str) -> str:
    """The right answer, or "" to go back. One of `answers` may be given by number, or in part."""
    if not answers:
        return _read_line("The right answer, or none to go back: ", draft) or ""
    # Labels that are numbers themselves would be confused with their places in the list.
    numbered = not any(answer.isdecimal() for answer in answers)
    places = {str(at) if numbered else answer: answer for at, answer in enumerate(answers, 1)}
    fitting = places
    while True:
        cells = [line(f"{at:>2} {text}" if numbered else text) for at, text in fitting.items()]
        across = max(1, (columns() - 2) // (max(map(len, cells)) + 3))
        cells += [""] * (-len(cells) % across)
        print(*table([cells[at : at + across] for at in range(0, len(cells), across)]), sep="\n")
        typed = _read_line("The right label: its number or part of it, or none to go back: ") or ""
        fitting = {at: text for at, text in places.items() if typed.lower() in text.lower()}
        if typed in answers or typed in places:
            return typed if typed in answers else places[typed]
        if not typed or len(fitting) < 2:
            return next(iter(fitting.values()), typed) if typed else ""


def _card_lines(card: Card, place: str, decision: Mark) -> list[str]:
    """One output to label. Nothing is shortened, so an audit shows all that the judge saw."""
    lines = ["", paint(f"── {line(card.source)}: {place} ".ljust(columns() - 1, "─"), "dim")]
    for heading, shown in card.evidence.items():
        lines.append(paint(heading.capitalize(), "bold"))
        if isinstance(shown, str):
            lines += _indented(shown or "(blank)")
            continue
        for role, text in shown:
            first, *rest = _indented(text, 15)
            lines += [f"  {paint(opening(role, 11).ljust(13), 'dim')}{first[15:]}", *rest]
    lines.append("")
    if card.warning:
        lines += [paint(row, "yellow") for row in _indented(card.warning, 0)]
    if decision != Mark():
        lines += _indented(f"Now: {_summary(decision)}", 0)
    return [*lines, paint(harmless(card.question), "bold")]


def _summary(decision: Mark) -> str:
    verdict, expect, note = decision
    return line(" ".join(filter(None, [verdict, expect and f"→ {expect}", note and f"({note})"])))


def _indented(text: str, by: int = 2) -> list[str]:
    rows = harmless(text).split("\n")
    return [" " * by + part for row in rows for part in wrap(row, columns() - by - 1) or [""]]


def _read_line(prompt: str, draft: str = "") -> str | None:
    """A line that starts as `draft` and can be edited, or None after Ctrl-D."""
    if sys.platform != "win32":
        with suppress(ImportError):
            import readline

            readline.set_startup_hook(lambda: readline.insert_text(drafts.pop() if drafts else ""))
    drafts = [visible(draft)]
    with _single_keys(echo=True), suppress(EOFError):
        rows = [input(prompt)]
        # The further lines of a paste belong to the text, and must not be taken for keys.
        while _key_waits(0.05):
            rows.append(input())
        return "\n".join(rows).strip().encode(errors="replace").decode()
    print()
    return None


def _ignore_keys(seconds: float) -> None:
    """Discard keys until none has come for this long, so that a held key counts once."""
    while _key_waits(seconds) and _read_key():
        pass


if sys.platform == "win32":
    import msvcrt

    @contextmanager
    def _single_keys(*, echo: bool = False) -> Iterator[None]:
        yield

    def _key_waits(seconds: float) -> bool:
        time.sleep(seconds)
        return msvcrt.kbhit()

    def _read_key() -> str:
        return msvcrt.getwch().replace("\x03", "q")

else:
    import termios

    @contextmanager
    def _single_keys(*, echo: bool = False) -> Iterator[None]:
        """Within it, keys are read without waiting for Enter."""
        before, mode = termios.tcgetattr(0), termios.tcgetattr(0)
        mode[3] = mode[3] & ~(termios.ICANON | termios.ECHO) | (termios.ECHO if echo else 0)
        mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
        try:
            termios.tcsetattr(0, termios.TCSADRAIN, mode)
            yield
        finally:
            with suppress(termios.error):  # The terminal was closed.
                termios.tcsetattr(0, termios.TCSADRAIN, before)

    def _key_waits(seconds: float) -> bool:
        return bool(select([0], [], [], seconds)[0])

    def _read_key() -> str:
        # An arrow or a paste is several characters at once, and so matches no key.
        keys = os.read(0, 4096).decode(errors="replace")
        return keys[0] if len(set(keys.strip())) == 1 else keys
