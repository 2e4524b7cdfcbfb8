"""What an eval's results depend on. `version` does the same for production's replies."""

from hashlib import sha256
from typing import Any

from msgspec import to_builtins

from evalship.core.jsontext import Json, canonical
from evalship.core.request import listed
from evalship.suite.suite import Suite


def feature_fingerprints(suite: Suite) -> Json:
    """What the answers depend on, by part. Addresses and keys are left out, so that a laptop and CI
    agree."""
    settings = suite.settings
    http = settings.target.http if settings.target else None
    routes = [
        (to_builtins(route.when, enc_hook=str), _models(suite, route.use))
        for route in settings.routes
    ]
    app: list[Any] = [
        suite.label,
        [http.body, http.output, http.context, http.tool_calls] if http else None,
    ]
    if http and (http.messages or http.state):
        app.append([http.messages, http.state])
    parts: Json = {
        "prompt": [[(role, text.source) for role, text in suite.prompt.turns], settings.vars],
        "params": suite.params,
        "target" if settings.target else "models": [app, _models(suite, settings.model), routes],
    }
    if user := suite.user:
        parts["conversation"] = [_models(suite, user.user), user.max_turns]
    elif settings.conversation:
        parts["conversation"] = settings.conversation
    return parts


def fingerprint(suite: Suite) -> str:
    """Changes when the feature does, or the way that it is graded."""
    checks = [check.fingerprint for check in suite.checks]
    judges = [(j.name, j.question, _models(suite, j.model)) for j in suite.settings.judges]
    return sha256(canonical([feature_fingerprints(suite), checks, judges])).hexdigest()[:16]


def _models(suite: Suite, names: Any) -> list[tuple[str, Json]]:
    return [(model.id, model.params) for model in map(suite.model_settings, listed(names))]
