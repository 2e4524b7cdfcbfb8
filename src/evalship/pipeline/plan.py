"""What a pipeline needs to know about a feature."""

from pathlib import Path

from msgspec import Struct, field

from evalship.checks import Check
from evalship.core.settings import CacheSettings, ModelSettings, Route, TraceSettings


class Plan(Struct, kw_only=True):
    name: str
    version: str = ""  # The suite's. A judge and a model that passes through have none.
    models: dict[str, ModelSettings]  # Every name that the other fields use.
    ladder: list[str]  # The models to try, in order, when no route matches.
    routes: list[Route] = []
    guards: list[Check] = []
    cache: CacheSettings = field(default_factory=CacheSettings)
    trace: TraceSettings = field(default_factory=TraceSettings)
    timeout: float = 120
    retries: int = 2
    folder: Path = Path()
    passthrough: bool = False  # Callers get the provider's own reply, however it finished.
    is_shadow: bool = False

    def alias(self, name: str) -> str | None:
        """A name in `models`, unless it is only the model's id, or that and its place."""
        id = self.models[name].id
        return None if name == id or name.startswith(f"{id}#") else name
