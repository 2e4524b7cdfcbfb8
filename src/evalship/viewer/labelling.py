"""Labelling in a browser: the pages that an audit and a review share."""

from collections.abc import Callable
from shlex import quote
from typing import Any
from urllib.parse import urlencode

from evalship.audit.labelling import PAUSE_SECONDS, Labelling, Mark, next_waiting, to_undo
from evalship.core.errors import EvalshipError, UsageError
from evalship.reports.report import Sentence
from evalship.suite import Suite
from evalship.viewer.pages import Page, PageRequest, page


def suites_page(
    request: PageRequest, section: str, row: Callable[[Suite], tuple[str, str] | None]
) -> Page:
    """A section's first page, which lists each suite that `row` describes."""
    rows, errors = {}, []
    for name in request.project.suites():
        try:
            if cells := row(request.project.load(name)):
                rows[name] = cells
        except EvalshipError as error:
            errors.append(Sentence(str(error)))
    return page("labelling_suites.html", section=section, rows=rows, errors=errors)


class LabellingPages:
    """One request to the pages of a section, "Audit" or "Review".

    In an address, `at` is the output to show and `last` is the one that was just labelled. With
    `list` it shows the labels, and with `stop` the section's own last page.
    """

    def __init__(
        self, request: PageRequest, section: str, suite: Suite, labelling: Labelling
    ) -> None:
        self._request, self._section, self._suite = request, section, suite
        self._labelling = labelling
        self._entries = labelling.entries()
        self._by_key = {entry.key: entry for entry in self._entries}
        self._last = request.query.get("last", "")

    def answer(self) -> Page | None:
        """Act on a form, or show an output or the list. None once there is no more to show."""
        query = self._request.query
        if self._request.form:
            return self._act(self._request.form)
        if "list" in query:
            return self.page("labelling_list.html")
        key = query["at"] if query.get("at") in self._by_key else next_waiting(self._entries)
        return self._card(key) if key and "stop" not in query else None

    def page(self, template: str, status: int = 200, **values: Any) -> Page:
        return page(
            template,
            status,
            section=self._section,
            name=self._suite.name,
            suite_argument=quote(str(self._suite.path)),
            link=self._link,
            labelling=self._labelling,
            entries=self._entries,
            left=sum(not entry.decision.verdict for entry in self._entries),
            undo=to_undo(self._entries, self._last),
            pause=PAUSE_SECONDS if self._last or "undo" in self._request.form else 0,
            **values,
        )

    def _act(self, form: dict[str, str]) -> Page:
        if (undone := self._by_key.get(form.get("undo", ""))) and undone.can_undo:
            self._labelling.save(undone.key, Mark(note=undone.decision.note))
            self._entries = self._labelling.entries()
            self._by_key = {entry.key: entry for entry in self._entries}
            return self._card(undone.key, undone.decision)
        key = form.get("key", "")
        entry = self._by_key.get(key)
        before = entry.decision if entry else Mark()
        expect, note = (form.get(name, "").replace("\r\n", "\n") for name in ("expect", "note"))
        choice = next((x for x in self._labelling.choices if x.verdict == form.get("grade")), None)
        if choice:
            # An earlier correction gives way to another verdict. One that was just typed must not.
            is_earlier = not choice.asks_for_answer and form.get("expect") == form.get("earlier")
            given = Mark(choice.verdict, "" if is_earlier else expect, note)
        elif form.get("go") or "undo" in form:  # Leaving an output keeps its note.
            given = before._replace(note=note)
        else:
            raise UsageError("Nothing was saved: that is not one of the verdicts.")
        try:
            if given != before:
                self._labelling.save(key, given)
        except UsageError as refusal:
            if entry is None:
                raise
            return self._card(key, given._replace(expect=expect), str(refusal))
        if choice:
            self._last = key
        if form.get("go") in ("list", "stop"):
            return Page(status=303, location=self._link(**{form["go"]: "1"}))
        following = next_waiting(self._entries, "" if choice and before.verdict else key)
        return Page(
            status=303, location=self._link(at=following) if following else self._link(stop="1")
        )

    def _card(self, key: str, typed: Mark | None = None, refusal: str = "") -> Page:
        entry = self._by_key[key]
        return self.page(
            "labelling_card.html",
            400 if refusal else 200,
            entry=entry,
            number=self._entries.index(entry) + 1,
            card=self._labelling.card(key),
            typed=typed or entry.decision,
            refusal=refusal,
        )

    def _link(self, **more: str) -> str:
        query = {"suite": self._request.query["suite"], "last": self._last, **more}
        return f"/{self._section.lower()}?{urlencode({k: v for k, v in query.items() if v})}"
