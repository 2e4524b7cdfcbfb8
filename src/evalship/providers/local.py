"""A Hugging Face model, run in this process by mistral.rs."""

import atexit
import os
import threading
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalship.core.errors import (
    CallFailed,
    CannotMeasure,
    EvalshipError,
    UsageError,
    install_command,
    require,
)
from evalship.core.jsontext import Json, encode
from evalship.core.messages import (
    content_parts,
    pop_stops,
    pop_token_cap,
    text_of,
    without_defaults,
)
from evalship.core.reply import Completion, Delta, Emit, Usage
from evalship.core.request import Request
from evalship.core.settings import Limits, ModelSettings
from evalship.core.usercode import Crashed, call
from evalship.providers.hub import fetch, is_model
from evalship.providers.model import Model
from evalship.providers.prices import Prices
from evalship.wires import brief
from evalship.wires.chat.client import FINISHES
from evalship.wires.client import SHAPE_ERRORS, finish_outcome, unsupported

# Without a cap, a small model can write for minutes. "truncated" is clearer than "timeout".
_DEFAULT_MAX_TOKENS = 1024
_SAME_NAME = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_KNOWN = {*_SAME_NAME, "messages", "stop", "response_format", "user"}

_engines: dict[Path, Any] = {}
_loading = threading.Lock()
_in_native_code = threading.Lock()  # Held while a thread waits in native code.
_loaded_by: int | None = None


class LocalModel(Model):
    enforces_schema = True

    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        super().__init__(settings)
        # One call at a time by default, since batching changes the rounding and so some answers.
        limits = settings.limits or Limits()
        self.limits = replace(limits, concurrency=limits.concurrency or 1)
        self._prices = Prices(settings.price) if settings.price else None
        path = Path(os.path.expanduser(self.name))  # noqa: PTH111 (it never raises)
        if is_model(folder / path):  # Otherwise the path is from the working directory.
            path = folder / path
        is_path = self.name.startswith((".", "~")) or path.is_absolute() or is_model(path)
        self.folder = path.resolve() if is_path else None
        # The files' times are part of the identity, so that retraining clears the cache.
        files = sorted(path.glob("*.*")) if is_path else []
        self._identify(self.folder, [file.lstat().st_mtime_ns for file in files])
        if not find_spec("mistralrs"):
            self.missing = f'{self.id} needs the "local" extra. Run: {install_command("local")}'

    def cost(self, usage: Usage) -> float | None:
        return self._prices.cost(usage) if self._prices else 0.0

    def _load(self) -> None:
        global _loaded_by
        _refuse_after_fork()
        with _loading:
            folder = self.folder or fetch(self.name)
            if not is_model(folder):
                raise UsageError(
                    f"{folder} holds no model: it needs config.json, tokenizer.json and weights "
                    "as .safetensors."
                )
            if folder not in _engines:
                # With a thread on every core, one busy core stalls all the others.
                threads = str(min(8, max(1, (os.cpu_count() or 2) // 2)))
                os.environ.setdefault("RAYON_NUM_THREADS", threads)
                os.environ.setdefault("CANDLE_NUM_THREADS", threads)
                os.environ.setdefault("RUST_LOG", "off")
                library = require("mistralrs", "local")
                which = library.Which.Plain(model_id=str(folder), dtype=library.ModelDType.F32)
                _loaded_by = os.getpid()
                _engines[folder] = library.Runner(which, prefix_cache_n=0, token_source="none")
            self._engine = _engines[folder]

    async def complete(
        self, request: Request, emit: Emit | None = None, reuse: bool = True
    ) -> Completion:
        if request.native and request.native.wire == "embeddings":
            raise unsupported("embeddings", "a local model")
        body = self._body(request)
        try:
            _refuse_after_fork()
            await self.prepare()
        except EvalshipError as error:
            raise CallFailed("provider_error", str(error)) from None
        try:
            asked = require("mistralrs", "local").ChatCompletionRequest(**_translate(body))
        except SHAPE_ERRORS as error:
            raise CallFailed("bad_request", f"the request is malformed ({error!r})") from None

        # Always a stream, because dropping one is the only way to stop the engine.
        chunks = await _step(self._engine.send_chat_completion_request, asked)
        text, reason, usage = [], None, None
        try:
            while not reason and (chunk := await _step(next, chunks, None)):
                choice = chunk.choices[0]
                text.append(choice.delta.content or "")
                reason, usage = choice.finish_reason, chunk.usage
                if emit is not None:
                    await emit(Delta(text[-1], reasoning=choice.delta.reasoning_content or ""))
        finally:
            del chunks
        counts = Usage(usage.prompt_tokens, usage.completion_tokens) if usage else Usage()
        return Completion(
            {"role": "assistant", "content": "".join(text)},
            finish_outcome(reason, FINISHES),
            reason or "",
            counts,
            self.cost(counts),
            body.get("temperature"),
        )


def _translate(body: Json) -> Json:
    body = without_defaults(body)
    cap = pop_token_cap(body)
    for name in body.keys() - _KNOWN:
        if not (name == "seed" and body.get("temperature") == 0):  # Then nothing is random.
            raise unsupported(f'"{name}"', "a local model")
    asked = {name: body[name] for name in _SAME_NAME if name in body} | {
        "model": "default",
        "stream": True,
        "messages": [_turn(message) for message in body["messages"]],
        "max_tokens": cap or _DEFAULT_MAX_TOKENS,
        "stop_seqs": pop_stops(body),
    }
    wanted = body.get("response_format", {"type": "text"})
    if wanted["type"] != "text":
        free = wanted["type"] == "json_object"
        schema = {"type": "object"} if free else wanted["json_schema"]["schema"]
        # Left free to indent, a small model may write spaces until its tokens run out.
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        asked["grammar"] = encode({"x-guidance": layout} | schema).decode()
        asked["grammar_type"] = "json_schema"
    return asked


def _turn(message: Json) -> dict[str, str]:
    if message.get("tool_calls") or message["role"] == "tool":
        raise unsupported("tool calls", "a local model")
    for part in content_parts(message):
        if part["type"] != "text":
            raise unsupported(f'"{part["type"]}" content', "a local model")
    role = "system" if message["role"] == "developer" else message["role"]
    return {"role": role, "content": text_of(message.get("content"))}


async def _step(function: Callable[..., Any], *args: object) -> Any:
    """Call the engine on another thread. Its errors become CallFailed."""

    def guarded() -> Any:
        with _in_native_code:
            return function(*args)

    try:
        return await call(guarded)
    except Crashed as crash:
        # The engine refuses a prompt that is too long, or a bad schema, with ValueError.
        refused = isinstance(crash.error, ValueError)
        # Drop the engine's backtrace, and its advice on options that evalship does not have.
        cause = str(crash.error).partition("\n")[0].partition(", perhaps consider")[0]
        raise CallFailed("bad_request" if refused else "provider_error", brief(cause)) from None


def _refuse_after_fork() -> None:
    if _loaded_by not in (None, os.getpid()):
        raise CannotMeasure(
            "a local model's threads do not survive a fork. "
            'Fork before its first call, or start processes with "spawn".'
        )


@atexit.register
def _leave_native_code() -> None:
    # A daemon thread that returns from Rust while Python shuts down aborts the process.
    if _loaded_by == os.getpid():
        _in_native_code.acquire(timeout=2)
