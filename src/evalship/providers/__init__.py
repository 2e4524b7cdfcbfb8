"""Calling models. `connect` gives a `Model`, whichever provider is behind it.

`http` and `embedder` are slow to load, so those who need them import them by name.
"""

from evalship.providers.model import Model, connect
from evalship.providers.presets import PRESETS, default_model, setting

__all__ = ["PRESETS", "Model", "connect", "default_model", "setting"]
