"""The one place where numbers become text."""

import time
from math import floor, log10


def percent(share: float, digits: int | None = None) -> str:
    """Never rounded to 0% or 100% unless it is exactly that."""
    places = 1 if digits is None else digits
    while 0 < share < 1 and round(share * 100, places) in (0, 100):
        places += 1
    text = f"{share * 100:.{places}f}"
    return f"{text.removesuffix('.0') if digits is None else text}%"


def interval(bounds: tuple[float, float]) -> str:
    return f"{percent(bounds[0], 0)[:-1]}–{percent(bounds[1], 0)}"


def points(share: float) -> str:
    """A difference between two shares, as in "8.3 points"."""
    text = points_figure(share)
    return f"{text} point{'' if text.lstrip('-') == '1' else 's'}"


def points_figure(share: float) -> str:
    text = f"{share * 100:.2g}" if 0 < abs(share) < 0.01 else f"{share * 100:.1f}"
    return text.removesuffix(".0")


def money(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    if not usd:
        return "$0"
    rounded = float(f"{abs(usd):.2g}")  # Rounding may add a digit, as 0.0999 becomes 0.10.
    return f"${usd:,.{max(2, 1 - floor(log10(rounded)))}f}"


def spend(known: float, is_all: bool) -> str:
    """A cost, of which only a part is known if some call has no price."""
    return money(known) if is_all else f"over {money(known)}" if known else money(None)


def utc(moment: float, form: str = "%Y-%m-%d %H:%M UTC") -> str:
    """Every time in a report on production is in UTC, as its slices of time are."""
    return time.strftime(form, time.gmtime(moment))


def local_time(moment: float, form: str = "%Y-%m-%d %H:%M %Z") -> str:
    return time.strftime(form, time.localtime(moment))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(number: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if number < 1000:
            return f"{number:.{0 if unit == 'bytes' else 1}f} {unit}"
        number /= 1000
    return f"{number:.1f} GB"
