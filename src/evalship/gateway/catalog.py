"""What a gateway serves: its suites, and the models that it lets through."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from evalship.cache import redis_for
from evalship.core.errors import EvalshipError, UsageError, unknown
from evalship.core.listener import Listener
from evalship.core.outcomes import Outcome
from evalship.core.request import Wire, listed
from evalship.core.settings import Limits, ModelSettings
from evalship.gateway.errors import without_addresses
from evalship.providers import Model, connect
from evalship.rollout.gated import require_gated
from evalship.service import Service
from evalship.suite import Suite, find_suites, is_suite, load_suite, trace_url
from evalship.tracing import Tracer, url_in_environment
from evalship.wires.server import GatewayError

# Some providers put the name in the URL's path, where "..", "?" or "#" would lead elsewhere.
_MODEL_NAME = re.compile(r"(?!.*\.\.)[\w.:/@+~=-]{1,200}", re.ASCII)
_MAX_MODELS = 256


class CatalogEntry(Struct):
    """A suite, or a model that passes through, which a request's `model` can name."""

    service: Service
    suite: Suite | None = None
    answers: tuple[Outcome, ...] = ("ok",)  # The outcomes that are replies and not errors.
    exists: bool = True  # False until a provider has shown that it knows the name.
    guarded: bool = False


class Catalog:
    """The suites and models on offer. Loads every suite, and raises EvalshipError for a bad one."""

    def __init__(
        self,
        paths: Sequence[str],
        allowed: Sequence[str],
        listener: Listener,
        workers: int,
        before: "Catalog | None" = None,
        *,
        gated: bool = False,
    ) -> None:
        self._paths, self.allowed, self._listener, self._workers = paths, allowed, listener, workers
        self.suites: dict[str, CatalogEntry] = {}
        self.skipped: list[str] = []
        self.only_tried: list[str] = []  # Candidates that cannot be served under their own names.
        self._candidates: list[str] = []  # Those that can.
        self._gated = gated
        self.ungated: list[str] = []  # Why `--gated` would refuse a suite.
        self.tracers: list[Tracer] = []  # Of every suite, served or not.
        self._models: dict[str, CatalogEntry] = before._models if before else {}
        files = find_suites(paths) if paths or any(map(is_suite, Path("evals").rglob("*"))) else []
        # Decided once, so that a reload that finds no suite cannot let every model through.
        self.is_open: bool = before.is_open if before else not (files or allowed or gated)
        loaded, candidates = _load(files)
        # Flags and spans must find any request, so a gateway has one store.
        suites = loaded.values()
        traced = [it.sources for it in suites if it.settings.model or it.settings.trace.url]
        self._trace_url: str | None = None if url_in_environment() else trace_url(traced)
        if before and before._trace_url != self._trace_url:
            self._models = {}
        for file, suite in loaded.items():
            self._add(file, suite)
        for file, candidate in candidates.items():
            self._add_candidate(file, candidate)
        # With only suites that have no model, there are still their apps' spans to take in.
        if not (files or allowed or self.is_open):
            instead = "leave out --gated" if gated else "use --allow-model"
            raise UsageError(f"there is no suite here to serve. Add one, or {instead}.")
        # Stands in for every model that passes through, to handle flags and to preload code.
        self.plain = Service.passthrough("openai:any", self._trace_url)
        if self.is_open:
            self._refuse_self_call(self.plain)

    def _add(self, file: Path, suite: Suite) -> None:
        if not suite.settings.model and file not in map(Path, self._paths):
            folder = suite.sources.folder("trace")
            self.tracers.append(Tracer(suite.name, suite.settings.trace, folder))
            self.skipped.append(suite.name)
        elif earlier := self.suites.get(suite.name):
            assert earlier.suite is not None
            message = f"this suite has the same name as {earlier.suite.path}. Rename one."
            raise UsageError(message, str(file))
        else:
            self._check_baseline(suite)
            _share_limits(suite, self._workers)
            with suite.errors_at("model"):
                service = self._refuse_self_call(Service(suite, self._admit_candidate))
            service.pipeline.require_keys()
            guarded = any(guard.enforce for guard in service.pipeline.plan.guards)
            self.suites[suite.name] = CatalogEntry(service, suite, guarded=guarded)
            self.tracers.append(service.pipeline.tracer)

    def _add_candidate(self, file: Path, suite: Suite | None) -> None:
        """Serve another suite's candidate under its own name too, but never fail for its sake."""
        if suite and (url_in_environment() or suite.sources.trace_url == self._trace_url):
            with suppress(EvalshipError):
                self._add(file, suite)
                self._candidates.append(suite.name)
                return
        self.only_tried.append(str(file))

    def _admit_candidate(self, suite: Suite) -> None:
        _share_limits(suite, self._workers)
        plan = suite.plan()
        with suite.errors_at("model"):
            self._refuse_own_url(connect(model, plan.folder) for model in plan.models.values())

    def _check_baseline(self, suite: Suite) -> None:
        try:
            if suite.settings.model:  # Without one, there is a plainer error to come.
                require_gated(suite)
        except (UsageError, OSError) as error:
            if self._gated:
                raise
            self.ungated.append(f"Not gated: {error}")

    def reloaded(self) -> "Catalog":
        return Catalog(
            self._paths, self.allowed, self._listener, self._workers, self, gated=self._gated
        )

    def listing(self) -> str:
        """The suites that are served, each with its version."""
        versions = {name: it.service.pipeline.plan.version for name, it in self.suites.items()}
        return ", ".join(f"{name} ({version})" for name, version in versions.items()) or "none"

    async def prepare(self) -> None:
        """Do the slow loading at start-up, so that the first requests need not wait for it."""
        for name, entry in list(self.suites.items()):
            try:
                await entry.service.prepare()
            except EvalshipError:
                if name not in self._candidates:
                    raise
                del self.suites[name]
        if self.is_open or self.allowed:
            await self.plain.pipeline.prepare()

    def names(self) -> list[str]:
        return [*self.suites, *(glob for glob in self.allowed if _MODEL_NAME.fullmatch(glob))]

    def find(self, name: str, wire: Wire) -> CatalogEntry:
        """What a request's `model` stands for. Raises GatewayError."""
        if found := self.suites.get(name):
            return found
        id = _model_id(name, wire)
        return self._models.get(id) or self._admit(name, id)

    def _admit(self, name: str, id: str) -> CatalogEntry:
        """Add a model that is asked for by name, if it may pass through."""
        if not _MODEL_NAME.fullmatch(name):
            raise GatewayError(
                "`model` is neither a suite's name nor a model's.", 404, "model_not_found"
            )
        # A local model is downloaded and run on this machine, so "*" is not consent enough.
        is_local = id.lower().startswith("local:")
        globs = [glob for glob in self.allowed if not is_local or glob.startswith("local:")]
        spellings = (id, id.removeprefix("openai:"))
        matches = any(fnmatchcase(each, glob) for each in spellings for glob in globs)
        if not matches and (is_local or not self.is_open):
            hint = f"{unknown('suite', name, self.suites)} " if self.suites else ""
            remedy = f"To pass {id} through, start the gateway with --allow-model {id}"
            if self._gated:  # It does not go with --allow-model.
                remedy = "This gateway serves only suites that match their baselines."
            raise GatewayError(hint + remedy, 404, "model_not_found")
        try:
            service = self._refuse_self_call(Service.passthrough(id, self._trace_url))
        except UsageError as error:
            raise GatewayError(without_addresses(error.message), 404, "model_not_found") from None
        if len(self._models) >= _MAX_MODELS:
            del self._models[min(self._models, key=lambda id: self._models[id].exists)]
        self._models[id] = CatalogEntry(
            service, None, ("ok", "truncated", "filtered"), exists=False
        )
        return self._models[id]

    def _refuse_self_call(self, service: Service) -> Service:
        self._refuse_own_url(service.pipeline.models.values())
        return service

    def _refuse_own_url(self, models: Iterable[Model]) -> None:
        for model in models:
            if self._listener.is_at(model.base_url):
                raise UsageError(
                    f"the base URL for {model.id.partition(':')[0]} is this gateway's own "
                    f"({self._listener.url}), so each request would call itself. Set "
                    "OPENAI_BASE_URL and the like for your app only, not for the gateway."
                )


def _load(files: list[Path]) -> tuple[dict[Path, Suite], dict[Path, Suite | None]]:
    """The suites, and apart from them those that are others' candidates, which may be broken."""
    suites: dict[Path, Suite] = {}
    errors: dict[Path, EvalshipError] = {}
    for file in files:
        try:
            suites[file] = load_suite(file)
        except EvalshipError as error:
            errors[file] = error
    # A candidate that began as a copy of the present suite may still name itself.
    tries = {
        file: path.resolve()
        for file, suite in suites.items()
        if (path := suite.sources.candidate) and path.resolve() != file.resolve()
    }
    candidates: dict[Path, Suite | None] = {}
    for file in files:
        if file.resolve() in tries.values() and file not in tries:
            candidates[file] = suites.pop(file, None)
        elif file in errors:
            raise errors[file]
    return suites, candidates


def _share_limits(suite: Suite, workers: int) -> None:
    """Cut each limit to one worker's share, rounded down so that the total holds."""
    settings = suite.settings

    def share(model: Any, *keys: str) -> Any:
        if not isinstance(model, ModelSettings) or model.limits is None:
            return model
        if redis_for(settings.cache) and not model.id.startswith("local:"):
            return model
        limits = {name: most for name, most in asdict(model.limits).items() if most}
        for name, most in limits.items():
            if most < workers:
                raise UsageError(
                    f"{workers} workers cannot each have a share of {name}: {most}. Use "
                    f"--workers {most}, raise the limit, or share it through Redis with "
                    "EVALSHIP_CACHE_URL.",
                    suite.where(*keys, "limits", name),
                )
        return replace(model, limits=Limits(**{name: limits[name] // workers for name in limits}))

    suite.settings = replace(
        settings,
        model=[share(model, "model") for model in listed(settings.model)],
        models={alias: share(model, "models", alias) for alias, model in settings.models.items()},
    )


def _model_id(name: str, wire: Wire) -> str:
    if ":" in name and not name.startswith("ft:"):  # OpenAI's fine-tuned models are "ft:...".
        return name
    is_claude = wire == "messages" and name.startswith("claude-")
    return f"{'anthropic' if is_claude else 'openai'}:{name}"
