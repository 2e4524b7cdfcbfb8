"""Starting a gateway: one process, or several on one socket under a supervisor."""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from evalship.core.browsers import is_loopback
from evalship.core.errors import UsageError
from evalship.core.listener import Listener
from evalship.gateway.app import Gateway
from evalship.gateway.callers import ApiKeys
from evalship.gateway.catalog import Catalog
from evalship.gateway.logs import notify
from evalship.gateway.metrics import WorkerMetrics
from evalship.gateway.server import notify_reloaded, reloading, serve

_Work = Callable[[Catalog, int, int], int]  # From a catalog, a worker's number and its pipe.

_COULD_NOT_START = (2, 3)  # The exit codes for bad usage and for a model that cannot be loaded.


class _Supervisor:
    """Forks the workers, replaces any that die, and passes signals on to them."""

    def __init__(
        self, catalog: Catalog, listener: Listener, work: _Work, metrics: WorkerMetrics
    ) -> None:
        self._metrics = metrics
        self._catalog = catalog
        self._listener = listener
        self._work = work
        self._workers: dict[int, tuple[int, int]] = {}  # By process id: its number and its pipe.

    def run(self, count: int) -> int:
        signals: SimpleQueue[int] = SimpleQueue()
        for handled in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(handled, lambda number, _: signals.put(number))
        for number in range(count):
            self._start(number)
        code = None
        while code is None:
            match signals.get():
                case signal.SIGHUP:
                    self._reload()
                case signal.SIGCHLD:
                    code = self._replace_dead()
                case other:
                    code = 130 if other == signal.SIGINT else 0
        self._listener.socket.close()
        for _, pipe in self._workers.values():
            os.close(pipe)
        while self._workers:
            if signals.get() == signal.SIGINT:
                for pid in self._workers:
                    os.kill(pid, signal.SIGKILL)
            self._reap()
        return code

    def _start(self, number: int) -> None:
        commands, pipe = os.pipe()
        if pid := os.fork():
            os.close(commands)
            self._workers[pid] = (number, pipe)
            return
        for inherited in (pipe, *(pipe for _, pipe in self._workers.values())):
            os.close(inherited)
        # A terminal sends these to every process, and the supervisor passes them on.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Not os._exit: the CLI must still print a worker's errors, and exit hooks save its traces.
        raise SystemExit(self._work(self._catalog, number, commands))

    def _reap(self) -> list[tuple[int, int, int]]:
        """The number, pipe and exit code of each worker that has ended."""
        ended = []
        for pid in list(self._workers):
            found, status = os.waitpid(pid, os.WNOHANG)
            if found:
                ended.append((*self._workers.pop(pid), os.waitstatus_to_exitcode(status)))
        return ended

    def _replace_dead(self) -> int | None:
        """Start new workers for those that ended. Returns an exit code if one could not start."""
        ended = self._reap()
        for _, pipe, _ in ended:
            os.close(pipe)
        for number, _, code in ended:
            if code in _COULD_NOT_START:
                return code
            notify(f"Worker {number + 1} ended with code {code}. Starting another.")
            time.sleep(0.2)  # One that dies as it starts must not make a busy loop.
            self._start(number)
        return None

    def _reload(self) -> None:
        # The supervisor reads the suites too, for the workers that it starts later.
        with reloading(self._metrics):
            self._catalog = self._catalog.reloaded()
            for _, pipe in self._workers.values():
                with suppress(BrokenPipeError):
                    os.write(pipe, b"r")
            notify_reloaded(self._catalog)


def start(
    paths: Sequence[str],
    allowed: Sequence[str],
    *,
    host: str,
    port: int,
    workers: int,
    log: bool,
    gated: bool,
) -> int:
    """Serve until a signal says to stop, and return the exit code."""
    keys = ApiKeys()
    if not keys.required and not is_loopback(host):
        raise UsageError(
            f"with --host {host}, anyone who can reach this machine could spend on your provider "
            "keys. Set EVALSHIP_API_KEYS to the keys that callers must send, with commas between."
        )
    if gated and allowed:
        raise UsageError(
            "--gated serves only what was gated, and a model that passes through never was. "
            "Leave out --allow-model, or serve those models from a second gateway."
        )
    if workers > 1 and not hasattr(os, "fork"):
        raise UsageError("this system cannot run --workers. Start several gateways instead.")
    _allow_many_connections()
    listener = Listener(host, port)
    with listener.socket:
        first = Catalog(paths, allowed, listener, workers, gated=gated)
        metrics = [WorkerMetrics() for _ in range(workers)]

        def work(catalog: Catalog, number: int = 0, commands: int | None = None) -> int:
            def ready() -> None:
                if number == 0:
                    notify(_banner(catalog, listener, keys))

            metrics[number].resume()
            gateway = Gateway(catalog, keys, metrics[number], metrics, log)
            return serve(gateway, listener, ready, commands)

        if workers == 1:
            return work(first)
        metrics.append(WorkerMetrics())  # The supervisor's reloads can fail too.
        return _Supervisor(first, listener, work, metrics[-1]).run(workers)


def _allow_many_connections() -> None:
    # Each stream holds two sockets, and the usual soft limit is 1,024 or even 256.
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 65536 if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def _banner(catalog: Catalog, listener: Listener, keys: ApiKeys) -> str:
    others = "any provider:name, or an OpenAI model's name" if catalog.is_open else "none"
    required = f"required ({', '.join(keys.names)})" if keys.names else "required"
    rows = {
        "suites": catalog.listing(),
        "not served": catalog.skipped and f'{", ".join(catalog.skipped)} (no "model")',
        "not by name": catalog.only_tried and f"{', '.join(catalog.only_tried)} (a candidate)",
        "other models": ", ".join(catalog.allowed) or others,
        "spans": f"{listener.url}/v1/traces",
        "keys": required if keys.required else "not required (this machine only)",
    }
    lines = [f"  {name:<13} {value}" for name, value in rows.items() if value]
    return "\n".join([f"Serving on {listener.url}/v1", *lines, *catalog.ungated])
