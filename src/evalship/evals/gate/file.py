"""NAME.baseline.json, laid out for a pull request's diff: one sorted line a case, and no dates."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.files import read_text, replacing
from evalship.evals.gate.baseline import Baseline, Fingerprint, Record
from evalship.evals.gate.tally import parse_tally
from evalship.suite.files import refuse_newer
from evalship.suite.suite import Suite

FORMAT = 1


class Damaged(UsageError):
    """A baseline that no version of evalship could read, which `--accept` may replace."""


class _File(Struct, forbid_unknown_fields=True):
    format: int
    fingerprint: Fingerprint
    cases: list[Record]


_encode = msgspec.json.Encoder(enc_hook=lambda tally: tally.text).encode
_decode = msgspec.json.Decoder(_File, dec_hook=lambda _, text: parse_tally(str(text))).decode


def baseline_path(suite: Suite) -> Path:
    return suite.folder / f"{suite.name}.baseline.json"


def write_baseline(path: Path, baseline: Baseline) -> None:
    # The fingerprint has one line, so that two branches which each record a change conflict.
    fingerprint = _encode(baseline.fingerprint)
    head = b'{"format":%d,\n"fingerprint":%b,\n"cases":[\n' % (FORMAT, fingerprint)
    lines = [_encode(baseline.cases[id]) for id in sorted(baseline.cases)]
    with replacing(path) as file:
        file.writelines((head, b",\n".join(lines), b"\n]}\n"))


def read_baseline(path: Path) -> Baseline:
    return parse_baseline(read_text(path), str(path))


def parse_baseline(text: str, name: str) -> Baseline:
    try:
        refuse_newer(text, FORMAT, "this baseline", name)
        file = _decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        if conflict := re.search(r"(?m)^(<{7}|={7}|>{7})", text):
            raise Damaged(
                "this baseline has a merge conflict. Neither side measured the merged feature: "
                "keep either one (git checkout --theirs), then run `evalship baseline`.",
                _place(name, text, conflict.start()),
            ) from None
        cause, _, path = str(error).partition(" - at ")
        raise _damaged(cause, _place(name, text, _offset(text, cause, path))) from None
    cases = {record.id: record for record in file.cases}
    if not cases:
        raise _damaged("it has no cases", name)
    if len(cases) < len(file.cases):
        [(id, _)] = Counter(record.id for record in file.cases).most_common(1)
        place = _place(name, text, text.rfind(f'"id":{_encode(id).decode()}'))
        raise _damaged(f'case "{id}" is there twice', place)
    return Baseline(file.fingerprint, cases)


def _damaged(cause: str, where: str) -> Damaged:
    return Damaged(
        f"this is not a baseline as evalship wrote it: {cause}. Restore it from git, or record "
        "it anew with `evalship baseline --accept`.",
        where,
    )


def _offset(text: str, cause: str, path: str) -> int:
    """Where in the text msgspec's complaint points, or -1."""
    if byte := re.search(r"\(byte (\d+)\)", cause):
        return len(text.encode()[: int(byte[1])].decode(errors="ignore"))
    if index := re.match(r"`\$\.cases\[(\d+)", path):
        case = next(islice(re.finditer(r'\{\s*"id"', text), int(index[1]), None), None)
        return case.start() if case else -1
    return -1


def _place(name: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"{name}:{line}" if offset >= 0 else name
