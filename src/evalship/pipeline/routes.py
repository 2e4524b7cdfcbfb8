"""Which models a request goes to."""

from collections.abc import Callable, Mapping
from hashlib import sha256

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, canonical
from evalship.core.messages import estimate_tokens
from evalship.core.patterns import LIMIT, compile_pattern
from evalship.core.request import Request, listed
from evalship.core.settings import When
from evalship.pipeline.plan import Plan
from evalship.providers import SEARCH_MODEL, Model

# The parameters that turn on a provider's own search or tools.
_PROVIDER_TOOLS = frozenset(
    ("web_search_options", "search_parameters", "search_settings", "enable_search")
) | {"plugins", "mcp_servers", "data_sources"}
_MAY_OFFER_TOOLS = _PROVIDER_TOOLS | {"tools", "extra_body"}


class RouteTimeout(UsageError):
    """A route's pattern timed out. Skipping the route might send text to the wrong model."""


class Ladder:
    """Models in the order that they are tried, under the name of the route that leads to them."""

    def __init__(
        self, route: str, names: list[str], by_name: Mapping[str, Model], plan: Plan
    ) -> None:
        self.route = route
        self.models = models = [by_name[name] for name in names]
        self.aliases: dict[str, list[str | None]] = {}  # By the model's id.
        for name, model in zip(names, models, strict=True):
            self.aliases.setdefault(model.id, []).append(plan.alias(name))
        # With several models, the guards decide which one answers, so they are in the cache key.
        guards = [guard.fingerprint for guard in plan.guards if len(models) > 1]
        identities = [(model.identity, model.settings.params) for model in models]
        self.identity = sha256(canonical([identities, guards])).digest()
        self._searches = any(
            SEARCH_MODEL.search(model.id) or _offers_provider_tool(model.settings.params)
            for model in models
        )

    def uses_provider_tools(self, request: Request) -> bool:
        """Whether a provider may search, or run another tool itself, to answer this request."""
        return self._searches or _offers_provider_tool(request.body)

    def is_deterministic(self, request: Request) -> bool:
        """Whether every model is asked for temperature 0."""
        asked = request.body.get("temperature")
        for model in self.models:  # noqa: SIM110 - a generator doubles the time of this.
            if model.settings.params.get("temperature", asked) != 0:
                return False
        return True


def _offers_provider_tool(body: Json) -> bool:
    if _MAY_OFFER_TOOLS.isdisjoint(body):
        return False
    extra = body.get("extra_body")  # Gemini's Chat API takes its own tools there.
    google = extra.get("google") if isinstance(extra, dict) else None
    if isinstance(google, dict) and not all(map(_is_function, listed(google.get("tools")))):
        return True
    is_on = any(body.get(name) not in (None, False, []) for name in _PROVIDER_TOOLS)
    return is_on or not all(map(_is_function, listed(body.get("tools"))))


def _is_function(tool: object) -> bool:
    """Whether this is a tool that the caller runs, in OpenAI's, Anthropic's or Gemini's form."""
    return isinstance(tool, dict) and (
        tool.get("type") in ("function", "custom")
        or "function" in tool
        or "input_schema" in tool
        or tool.keys() <= {"functionDeclarations", "function_declarations"}
    )


class Router:
    def __init__(self, plan: Plan, models: Mapping[str, Model]) -> None:
        def ladder(route: str, use: str | list[str]) -> Ladder:
            return Ladder(route, [use] if isinstance(use, str) else use, models, plan)

        self._rules = [(matcher(rule.when), ladder(rule.name, rule.use)) for rule in plan.routes]
        self._default = ladder("default", plan.ladder)
        self.ladders = [*(ladder for _, ladder in self._rules), self._default]

    def choose(self, request: Request) -> Ladder:
        for matches, ladder in self._rules:
            if matches(request):
                return ladder
        return self._default


def matcher(when: When) -> Callable[[Request], bool]:
    """A test of whether all of a rule's conditions hold for a request."""
    pattern = None if when.matches is None else compile_pattern(when.matches)
    features = [when.has] if isinstance(when.has, str) else when.has
    wanted = {
        name: {as_text(option) for option in (value if isinstance(value, list) else [value])}
        for name, value in when.vars.items()
    }

    def matches(request: Request) -> bool:
        if when.tokens_over is not None and estimate_tokens(request.body) <= when.tokens_over:
            return False
        if when.tokens_under is not None and estimate_tokens(request.body) >= when.tokens_under:
            return False
        if not all(_has(request, feature) for feature in features):
            return False
        # As text, because a CSV cell "3" in an eval is the number 3 in production.
        if any(as_text(request.vars.get(name)) not in texts for name, texts in wanted.items()):
            return False
        try:
            return not pattern or bool(pattern.search(request.user_text, **LIMIT))
        except TimeoutError:
            raise RouteTimeout(
                f"a route's /{when.matches}/ ran out of time. Simplify it."
            ) from None

    return matches


def _has(request: Request, feature: str) -> bool:
    if feature == "tools":
        return bool(request.body.get("tools"))
    if feature == "context":
        return bool(request.context)
    return any(
        isinstance(part, dict) and part.get("type") == "image_url"
        for message in request.body.get("messages", ())
        if isinstance(message.get("content"), list)
        for part in message["content"]
    )
