"""Calling models. `connect` gives a `Model`, whichever provider and wire format is behind it.

model       what the pipeline sees of one
hosted      a model on a server, by its `presets`, `access`, `quirks` and `prices`
wires/      each API's requests and replies, and `failures` for their errors
http        the one HTTP client, over `address`, `connections` and `sse`
local, hub  a model in this process, and its download
semantic/   the small models that embed and compare texts
"""

from pathlib import Path

from evalship.core.errors import UsageError, unknown
from evalship.core.settings import ModelSettings
from evalship.providers.model import Model
from evalship.providers.presets import PRESETS, default_model

__all__ = ["Model", "connect", "default_model"]


def connect(settings: ModelSettings, folder: Path = Path()) -> Model:
    """The model that a suite in `folder` names. Nothing is loaded or sent yet."""
    provider, _, name = settings.id.partition(":")
    if not name.strip():
        raise UsageError(
            f'"{settings.id}" names no model. Write provider:name, as in openai:gpt-6-luna.'
        )
    if provider == "local":
        from evalship.providers.local import LocalModel

        return LocalModel(settings, folder)
    if provider not in PRESETS:
        raise UsageError(unknown("provider", provider, [*PRESETS, "local"]))
    from evalship.providers.hosted import HostedModel

    return HostedModel(settings, PRESETS[provider], folder)
