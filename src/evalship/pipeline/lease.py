"""A marker on disk that turns the cache off for the length of an uncached run, such as a gate.

It applies to every process that shares evalship's home folder. Each run has a file of its own in
one folder, and keeps touching it. The folder exists only while there are such files, so finding
that no lease is held costs at most one system call.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evalship.core.errors import WarnOnce
from evalship.core.steps import new_id
from evalship.core.store import home, make_private

_LAPSE_SECONDS = 10  # A lease that is not renewed for this long is a dead run's.
_RENEW_SECONDS = 1
# A busy process looks for a lease only this often, so a run waits this long after taking one.
_NOTICE_SECONDS = 0.005

_held_here: set[Path] = set()  # These count even if they could not be written.


class Lease:
    def __init__(self) -> None:
        self._folder = str(home() / "leases")
        self._free_until = 0.0
        self._warn = WarnOnce()

    def is_held(self) -> bool:
        if _held_here:
            return True
        if (now := time.monotonic()) < self._free_until:
            return False
        if not os.access(self._folder, os.F_OK):
            self._free_until = now + _NOTICE_SECONDS
            return False
        try:
            return any(map(_is_live, Path(self._folder).iterdir()))
        except OSError:  # The last run has just removed the folder.
            return False

    @contextmanager
    def hold(self) -> Iterator[None]:
        file, ended = Path(self._folder, new_id(time.time())), threading.Event()

        def keep_renewing() -> None:
            while not ended.wait(_RENEW_SECONDS):
                self._renew(file)

        self._renew(file)
        # A thread, because a target or a check may block any event loop.
        renewer = threading.Thread(target=keep_renewing, name="evalship", daemon=True)
        renewer.start()
        _held_here.add(file)
        time.sleep(_NOTICE_SECONDS)
        try:
            yield
        finally:
            _held_here.discard(file)
            ended.set()
            renewer.join()
            with suppress(OSError):  # The folder is not empty while another run holds the lease.
                for other in file.parent.iterdir():
                    if other == file or not _is_live(other):
                        other.unlink(missing_ok=True)
                file.parent.rmdir()

    def _renew(self, file: Path) -> None:
        for _ in range(3):  # A run that is ending may remove the folder between these steps.
            try:
                make_private(file.parent.parent)
                file.parent.mkdir(exist_ok=True)
                file.touch()
                return
            except OSError as error:
                cause = error.strerror
        self._warn(f"cannot write {file}: {cause}. Other processes may answer from their cache.")


def _is_live(file: Path) -> bool:
    try:
        # `abs`, so that a clock that was set back cannot keep a dead run's lease alive.
        return abs(time.time() - file.stat().st_mtime) < _LAPSE_SECONDS
    except OSError:
        return False
