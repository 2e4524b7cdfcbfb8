"""Renders a template as one page, with its style and script inline."""

import re
from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from evalship import __version__
from evalship.core.jsontext import as_text
from evalship.core.messages import text_of
from evalship.evals.history import partial_label
from evalship.reports import advice, numbers
from evalship.reports.builders.gate import stored_report
from evalship.reports.html import charts, steps
from evalship.reports.text import input_text, line, visible
from evalship.reports.timeline import call_text, timeline

_FOLDER = Path(__file__).parent
_STYLE, _SCRIPT = ((_FOLDER / name).read_text("utf-8") for name in ("page.css", "page.js"))
# Backticks mark code only around whole words. In a quoted fence or a pattern, they are text.
_CODE = re.compile(r"(?<![^\s(])`([^`]+)`(?![^\s.,:;)])")


def _csp_hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


# Even if a model's markup were ever left unescaped, it could run nothing and fetch nothing.
POLICY = (
    f"default-src 'none'; style-src {_csp_hash(_STYLE)}; script-src {_csp_hash(_SCRIPT)}; "
    "img-src data:; base-uri 'none'; form-action 'self'"
)


def render(template: str, **values: Any) -> Iterator[str]:
    """A page in pieces. With `served=True` it has the viewer's links and forms."""
    defaults = {"served": False, "read_only": False}
    stream = _environment().get_template(template).stream(defaults | values)
    stream.enable_buffering(100)
    return map(visible, stream)


@cache
def _environment() -> Environment:
    environment = Environment(
        # A feature names its own template by its path in the package: "routing/page.html".
        loader=FileSystemLoader([_FOLDER / "templates", _FOLDER.parents[1]]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(
        advice=advice.advice,
        charts=charts,
        folds=steps.folds,
        report_of=stored_report,
        partial_label=partial_label,
        policy=POLICY,
        script=Markup(_SCRIPT),
        style=Markup(_STYLE),
        timeline_of=timeline,
        version=__version__,
        zip=zip,
    )
    environment.filters.update(
        as_text=as_text,
        call_text=call_text,
        counted=numbers.count,
        duration=numbers.duration,
        input_text=input_text,
        interval=numbers.interval,
        line=line,
        money=numbers.money,
        number="{:,}".format,
        percent=numbers.percent,
        split_code=_CODE.split,
        text_of=text_of,
        utc=numbers.utc,
        when=numbers.local_time,
    )
    return environment
