"""Calling models. `connect` gives a `Model`, whichever provider is behind it.

`presets` has what is known of each provider. A `hosted` model uses `access` for its address and
key, `quirks` for its parameters and `prices` for its cost. It posts through `http`, which trusts
the `authorities`. A `local` model comes from the `hub`. The `embedder` turns texts into vectors,
with an `encoder`.

Only `model` and `presets` are imported here, so that start-up stays quick.
"""

from evalship.providers.model import Model, connect
from evalship.providers.presets import PRESETS, SEARCH_MODEL, default_model, setting

__all__ = ["PRESETS", "SEARCH_MODEL", "Model", "connect", "default_model", "setting"]
