"""What a call costs, from the suite's price or the published one.

genai-prices takes longer to import than a small suite takes to run, and longer to price a call
than we take to make it. So it is asked once for a model's rates, and the answer is kept.
"""

import math
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.files import replacing
from evalship.core.imports import import_apart
from evalship.core.jsontext import Json
from evalship.core.reply import Completion, Usage
from evalship.core.settings import Price
from evalship.core.store import home
from evalship.providers.presets import MODEL_FAMILY, SEARCH_MODEL

_QUARTER_HOUR = 900  # Published prices change only on the quarter hour.
_FORMAT = 2
_STANDARD_TIERS = ("auto", "default", "standard", "standard_only", "on_demand")


class _TokenRates(Struct, array_like=True):
    """USD for a million tokens."""

    over: int  # For prompts of more tokens than this.
    input: float
    cached: float
    cache_write: float
    output: float
    reasoning: float
    call: float = 0.0  # USD for a million calls.


class _Quote(Struct, array_like=True):
    """A model's rates, and the period in which they hold."""

    tiers: list[_TokenRates]  # The largest prompts first; empty if the price is unknown.
    start: float = 0.0
    until: float = math.inf


class _Saved(Struct):
    """The file prices.json."""

    format: int
    source: str  # Which release of the price list.
    quotes: dict[str, _Quote] = {}


class ModelPrices:
    """The prices of the models that answer under one name, at each service tier."""

    def __init__(
        self, price: Price | None, provider: str | None, name: str, is_deployment: bool
    ) -> None:
        self._price, self._provider, self._name = price, provider, name
        self._is_deployment = is_deployment
        self._searches = bool(SEARCH_MODEL.search(name))
        self._known: dict[tuple[str, str], Prices] = {}
        self._for_reply = lru_cache(maxsize=64)(self._find)

    def cost(self, usage: Usage) -> float | None:
        """What a call is expected to cost."""
        cost = self._at(self._name, "").cost(usage)
        # Callers pass an empty usage to ask if there is a price. A deployment's reply may name a
        # model that has one, so the answer for a deployment is yes.
        return 0.0 if self._is_deployment and usage == Usage() else cost

    def cost_of(self, completion: Completion, body: Json) -> float | None:
        """What a call cost, by the model and tier that the reply states, or else the request."""
        assert completion.usage is not None
        if not self._price and (self._searches or body.get("web_search_options") is not None):
            return None
        fast = "speed" in body and body["speed"] == "fast"
        tier = completion.tier or ("fast" if fast else str(body.get("service_tier") or ""))
        prices = self._for_reply(completion.served_model or self._name, tier, fast)
        return prices.cost(completion.usage) if prices else None

    def _find(self, name: str, tier: str, fast: bool) -> "Prices | None":
        if tier in _STANDARD_TIERS or tier.endswith("unspecified"):
            if fast and not self._price:  # The reply may be stating its tier, and not its speed.
                return None
            tier = ""
        if not self._is_deployment and not self._at(name, "").rates():
            # The list may lack the newest snapshot, but a proxy may also have used another model.
            family = MODEL_FAMILY.search(name.lower())
            if family and family[0] not in self._name.lower():
                return None
            name = self._name
        return self._at(name, tier)

    def _at(self, name: str, tier: str) -> "Prices":
        if (prices := self._known.get((name, tier))) is None:
            if len(self._known) > 64:  # The names come from the server, so bound them.
                self._known.clear()
            prices = self._known[name, tier] = Prices(self._price, self._provider, name, tier)
        return prices


class Prices:
    """The price of one model at one service tier: the suite's, or else the published one."""

    def __init__(
        self, price: Price | None, provider: str | None = None, name: str = "", tier: str = ""
    ) -> None:
        self._model = provider or "", name, tier
        if price:
            cached = price.input if price.cached is None else price.cached
            rates = _TokenRates(-1, price.input, cached, price.input, price.output, price.output)
            self._quote = _Quote([rates])
        else:
            self._quote = _Quote([], until=0 if provider else math.inf)

    def rates(self) -> list[_TokenRates]:
        if (now := time.time()) >= self._quote.until:
            self._quote = _quote(*self._model, now)
        return self._quote.tiers

    def cost(self, usage: Usage) -> float | None:
        for rates in self.rates():
            if usage.input_tokens > rates.over:
                fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
                return (
                    (fresh * rates.input if fresh > 0 else 0)
                    + usage.cached_tokens * rates.cached
                    + usage.cache_write_tokens * rates.cache_write
                    + usage.output_tokens * rates.output
                    + usage.reasoning_tokens * (rates.reasoning - rates.output)
                    + (rates.call if usage.input_tokens else 0)
                ) / 1e6
        return None


def _quote(provider: str, name: str, tier: str, now: float) -> _Quote:
    path, key = home() / "prices.json", f"{provider} {name} {tier}"
    spec = find_spec("genai_prices")
    assert spec is not None and spec.origin is not None
    saved = _Saved(_FORMAT, f"{spec.origin} {Path(spec.origin).stat().st_mtime_ns}")
    with suppress(OSError, ValueError):  # It is only a cache, so a bad file is replaced.
        found = msgspec.json.decode(path.read_bytes(), type=_Saved)
        if (found.format, found.source) == (saved.format, saved.source):
            saved.quotes = {k: q for k, q in found.quotes.items() if q.start <= now < q.until}
    if key in saved.quotes:
        return saved.quotes[key]
    quote = saved.quotes[key] = _published(provider, name, tier, now)
    if len(saved.quotes) <= 200 and path.parent.is_dir():
        with suppress(UsageError), replacing(path) as file:
            file.write(msgspec.json.encode(saved))
    return quote


def _published(provider: str, name: str, tier: str, now: float) -> _Quote:
    """The rates now, until they next change or a day has passed."""
    start = now - now % _QUARTER_HOUR
    until = start + 86400
    try:
        _, model = _price_list().find_provider_model(name, None, provider, None)
    except LookupError:
        return _Quote([], start, until)
    context: Any = {"service_tier": tier, "speed": tier} if tier else None
    if tier and not any(v.when.items() <= context.items() for v in model.price_variants or ()):
        return _Quote([], start, until)  # The list would give the standard rates.

    def at(moment: float) -> Any:
        return model.get_prices(datetime.fromtimestamp(moment, UTC), context)

    price = at(now)
    later = range(int(start) + _QUARTER_HOUR, int(until), _QUARTER_HOUR)
    until = next((moment for moment in later if at(moment) != price), until)
    if price.input_mtok is None and not name.endswith(":free"):
        return _Quote([], start, until)  # It is priced by something that we do not count.
    steps = {step.start for rate in vars(price).values() for step in getattr(rate, "tiers", ())}
    return _Quote(
        [_rates(price, over) for over in sorted({-1, *steps}, reverse=True)], start, until
    )


def _price_list() -> Any:
    """The installed list, or the one that an app which imports the package has set or updated."""
    if "genai_prices" not in sys.modules:
        with suppress(Exception):  # A later release may need more than the copy is given.
            return _installed_list()
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


@cache
def _installed_list() -> Any:
    """The package's own data and matching, without what it imports to download and parse updates.

    That is pydantic and an HTTP client, which are most of its import. Its schemas become bare
    objects here, so any use of one raises, and none can change a price.
    """
    schemas = ("ConfigDict", "Discriminator", "Field", "Tag", "TypeAdapter")
    pydantic = SimpleNamespace(**dict.fromkeys(schemas, lambda *args, **kwargs: object()))
    return import_apart("genai_prices", "data_snapshot", {"pydantic": pydantic}).get_snapshot()


def _rates(price: Any, over: int) -> _TokenRates:
    def rate(listed: Any, otherwise: float = 0.0) -> float:
        if listed is None:
            return otherwise
        reached = [step.price for step in getattr(listed, "tiers", ()) if step.start <= over]
        return float(reached[-1] if reached else getattr(listed, "base", listed))

    input, output = rate(price.input_mtok), rate(price.output_mtok)
    return _TokenRates(
        over,
        input,
        rate(price.cache_read_mtok, input),
        rate(price.cache_write_mtok, input),
        output,
        rate(price.output_reasoning_mtok, output),
        rate(price.requests_kcount) * 1000,
    )
