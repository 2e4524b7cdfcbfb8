"""Grading outputs in a terminal, one key for each."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import wrap

from evalship.audit.session import Audit
from evalship.evals.judges.labels import Grade, Label
from evalship.reports.text import columns, harmless, line, paint

_PROMPT = "[p] pass: yes   [f] fail: no   [s] skip   [u] undo   [q] stop "
_GRADES: dict[str, Grade] = {"p": "PASS", "y": "PASS", "f": "FAIL", "n": "FAIL"}
_STOP = ("q", "\x04", "")  # "\x04" is Ctrl-D, and "" means that the terminal was closed.


def ask_for_grades(audit: Audit, queue: list[Label]) -> None:
    """Show each output and save its grade, until the queue ends or the user stops."""
    done, at = len(audit.labels()), 0
    with _keys() as next_key:
        while at < len(queue):
            label = queue[at]
            title = f"{label.judge}: {done + at + 1} of {done + len(queue)}"
            print(*_card(title, *audit.question(label)), _PROMPT, sep="\n", end="", flush=True)
            while (key := next_key().lower()) not in (*_GRADES, "s", "u", *_STOP):
                pass
            print(_GRADES.get(key, ""))
            if key in _STOP:
                break
            if key == "u":
                at = max(0, at - 1)
                audit.save(queue[at], None)
                continue
            if key in _GRADES:
                audit.save(label, _GRADES[key])
            at += 1
    print()


@contextmanager
def _keys() -> Iterator[Callable[[], str]]:
    """Yields a function that reads one key, without waiting for Enter."""
    if sys.platform == "win32":
        import msvcrt

        yield lambda: msvcrt.getwch().replace("\x03", "q")
        return
    import os
    import termios
    import tty

    def next_key() -> str:
        key = os.read(0, 1)
        if key == b"\x1b":  # Arrows and the like end in letters, which must not count as grades.
            termios.tcflush(0, termios.TCIFLUSH)
        return key.decode(errors="replace")

    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield next_key
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _card(title: str, question: str, evidence: dict[str, str]) -> list[str]:
    """One output to grade. Nothing is shortened, so the user sees all that the judge saw."""
    lines = ["", paint(f"── {line(title)} ".ljust(columns() - 1, "─"), "dim")]
    for heading, text in evidence.items():
        lines += [paint(heading.capitalize(), "bold"), *_indented(text or "(blank)")]
    return [*lines, "", paint(harmless(question), "bold")]


def _indented(text: str) -> list[str]:
    rows = harmless(text).split("\n")
    return [f"  {part}" for row in rows for part in wrap(row, columns() - 3) or [""]]
