"""What a call costs."""

from collections.abc import Callable

from evalship.core.reply import Usage
from evalship.core.settings import Price

Pricing = Callable[[Usage], float | None]


def pricing(price: Price | None, provider: str | None, name: str) -> Pricing:
    if price is None:
        return lambda usage: None
    cached = price.input if price.cached is None else price.cached
    return lambda usage: (
        (usage.input_tokens - usage.cached_tokens) * price.input
        + usage.cached_tokens * cached
        + usage.output_tokens * price.output
    ) / 1e6
