"""Whether a reply fails only for what is around it, such as ** or a lead-in.

The proof is that the checks pass once it is unwrapped. No user's function or model runs again.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from evalship.checks.arguments import Extract
from evalship.checks.check import Check, passes
from evalship.checks.impossible import LIMITS
from evalship.checks.values import CheckFailed
from evalship.core.reply import Verdict
from evalship.core.transcript import Transcript

_MOST_CHARACTERS = 100_000
_MOST_LAYERS = 3
# After "I do not think that the answer is", what follows is not the answer.
_DENIAL = r"(?i)(?:\b(?:not|never|neither|nor|cannot|wrong|incorrect|doubt)\b|n['’]t\b)[^.!?\n]*$"


class _Layer(NamedTuple):
    name: str
    before: str  # A regex, as is `after`.
    after: str


_LAYERS = (
    _Layer("the ** around it", r"\*\*", r"\*\*"),
    _Layer("the * or _ around it", "[*_]", "[*_]"),
    _Layer("the quotes around it", r'["“‘«\x27]', r'["”’»\x27]'),
    _Layer("the code fence around it", r"`{3}(?:\w*\n)?", r"\n?`{3}"),
    _Layer("the backticks around it", "`", "`"),
    _Layer("the text around its code fence", r".*?`{3}\w*\n", r"\n?`{3}.*"),
    _Layer("a lead-in that ends in a colon", r'[^\n:{"]{1,100}:\**\s+', ""),
    _Layer('a lead-in such as "the answer is"', r".*\b[Tt]he (?:\w+ ){1,2}is:?\s+", ""),
    _Layer("a final full stop", "", r"\."),
)
_Layers = tuple[_Layer, ...]


def with_wrapping(
    checks: Sequence[Check], transcript: Transcript, verdicts: list[Verdict]
) -> list[Verdict]:
    """The verdicts. If unwrapping the reply mends all that failed, those name the wrapping."""
    failed = [check for check, one in zip(checks, verdicts, strict=True) if not one.passed]
    if not failed:
        return verdicts
    # Cutting a reply short can always meet a limit, which proves nothing about the rest of it.
    can_prove = all(map(_is_repeatable, failed)) and any(it.kind not in LIMITS for it in failed)
    layers = _mending(checks, failed, transcript) if can_prove else ()
    name = " and ".join(layer.name for layer in layers)
    # `extract` would let a guard pass a reply that the app cannot read, so it is for `expect`.
    is_offered = layers and any("expect" in check.variables for check in failed)
    extract = _extract(layers, failed, transcript) if is_offered else ""
    return [one if one.passed else replace(one, wrapping=name, extract=extract) for one in verdicts]


def _is_repeatable(check: Check) -> bool:
    return check.is_pure and not check.reads_conversation


def _mending(checks: Sequence[Check], failed: list[Check], transcript: Transcript) -> _Layers:
    """The fewest layers without which every check passes, or none."""
    for layers, bare in _unwrappings(transcript.text):
        unwrapped = replace(transcript, text=bare)
        if all(passes(check, unwrapped) for check in (*failed, *filter(_is_repeatable, checks))):
            return layers
    if len(failed) == 1 and (check := failed[0]).selectors:
        part: Any = transcript.text
        try:
            for select in check.selectors:
                part = select(part)
        except (CheckFailed, TimeoutError, RecursionError):
            return ()
        for layers, bare in _unwrappings(part if isinstance(part, str) else ""):
            if passes(replace(check, selectors=()), replace(transcript, text=bare)):
                return layers
    return ()


def _unwrappings(text: str) -> Iterator[tuple[_Layers, str]]:
    """The text without one layer, then without two, and so on."""
    if len(text) > _MOST_CHARACTERS:
        return
    level: list[tuple[_Layers, str]] = [((), text.strip())]
    for _ in range(_MOST_LAYERS):
        level = [
            ((*layers, layer), bare)
            for layers, wrapped in level
            for layer, pattern in _patterns()
            if (found := pattern.fullmatch(wrapped))
            and layer not in layers
            and not re.search(_DENIAL, found[1].rstrip()[-200:])
            and (bare := found[2].strip() + found[3])
        ]
        yield from level


@cache
def _patterns() -> list[tuple[_Layer, re.Pattern[str]]]:
    """A full stop after a closing mark stays, since most checks ignore it."""
    patterns = []
    for layer in _LAYERS:
        inside = ".+?" if layer.after.endswith("*") else ".+"  # Up to the first closing fence.
        stop = r"\.?" if layer.before and layer.after else ""
        patterns.append((layer, re.compile(f"(?s)({layer.before})({inside}){layer.after}({stop})")))
    return patterns


def _extract(layers: _Layers, failed: list[Check], transcript: Transcript) -> str:
    """An `extract` with which these checks pass, if there is one. It matches a bare reply too."""
    before = "".join(f"(?:{one.before})?" for one in layers if one.before)
    after = "".join(
        f"(?:{one.after}{r'[.]?' * bool(one.before)})?" for one in layers[::-1] if one.after
    )
    source = f"(?s)^{before}(.+?){after}$"
    for check in failed:
        select = _selector(source, check.kind.verbatim or check.fingerprint.get("exact", False))
        if check.selectors or not passes(replace(check, selectors=(select,)), transcript):
            return ""
    return source


@cache
def _selector(source: str, verbatim: bool) -> Extract:
    return Extract(source, verbatim=verbatim)
