"""What the rest of evalship knows of a model, and `connect`, which makes one."""

import asyncio
import os
from abc import ABC, abstractmethod
from hashlib import sha256
from pathlib import Path
from threading import Lock

from evalship.core.errors import CannotMeasure, EvalshipError, UsageError, unknown
from evalship.core.jsontext import Json, canonical
from evalship.core.messages import TOKEN_CAPS
from evalship.core.reply import Completion, Emit, Usage
from evalship.core.request import Request, Wire
from evalship.core.settings import Limits, ModelSettings
from evalship.core.usercode import Crashed, call
from evalship.providers.presets import PRESETS
from evalship.wires import brief
from evalship.wires.client import unsupported


class Model(ABC):
    """One model at one provider. It makes single calls; the pipeline retries and caches."""

    wire: Wire = "chat"
    base_url = ""  # Without credentials, so it can be shown.
    folder: Path | None = None  # Of a local model's weights, if the suite gives their path.
    missing: str | None = None  # What to set before this model can be called.
    enforces_schema = False  # Whether the provider is known to enforce a JSON schema.
    ready = False  # Whether `prepare` has nothing left to do.
    identity: bytes  # Equal for models that share a cache and limits.

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.id = settings.id
        self.name = settings.id.partition(":")[2].strip()
        self.limits: Limits | None = settings.limits
        self._params = settings.params
        if settings.params.keys() & TOKEN_CAPS:  # It replaces the request's cap, under either name.
            self._params = dict.fromkeys(TOKEN_CAPS) | settings.params
        self._loading: dict[int, Lock] = {}  # By process id, since a fork may copy a held lock.
        self._waiting: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    async def prepare(self) -> None:
        """Do the slow one-time work, which no request's timeout should have to cover."""
        if self.ready:
            return
        # A loop's requests wait here, or each would start a thread only to wait for the first.
        async with self._waiting.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            try:
                if not self.ready:  # On a daemon thread, which Ctrl-C need not wait for.
                    await call(self._load_once)
            except Crashed as crash:
                if isinstance(crash.error, EvalshipError):
                    raise crash.error from None
                cause = brief(str(crash.error).partition("\n")[0])
                raise CannotMeasure(f"cannot load {self.id}: {cause}") from crash.error
        self._waiting.clear()

    def _load_once(self) -> None:
        with self._loading.setdefault(os.getpid(), Lock()):
            if not self.ready:
                self._load()
                self.ready = True

    @abstractmethod
    def _load(self) -> None:
        """The blocking part of `prepare`."""

    @abstractmethod
    async def complete(
        self, request: Request, emit: Emit | None = None, reuse: bool = True
    ) -> Completion:
        """Make one call, as a stream if there is an `emit`. Raises only CallFailed.

        With `reuse`, it may go on a connection that an earlier call left open.
        """

    @abstractmethod
    def cost(self, usage: Usage) -> float | None:
        """USD, or None if the price is unknown."""

    def _identify(self, *facts: object) -> None:
        self.identity = sha256(canonical([self.id, *facts])).digest()

    def _body(self, request: Request) -> Json:
        """A copy of the request in the Chat format, with this model's params over it."""
        if request.native and request.native.untranslatable:
            raise unsupported(request.native.untranslatable, self.id)
        body = request.body | self._params
        if None in body.values():
            return {key: value for key, value in body.items() if value is not None}
        return body


def connect(settings: ModelSettings, folder: Path = Path()) -> Model:
    """The model that a suite in `folder` names. Nothing is loaded or sent yet.

    model = connect(ModelSettings("openai:gpt-6-luna"))
    completion = await model.complete(Request({"messages": messages}))
    """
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
