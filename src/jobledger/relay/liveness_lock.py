"""Each relay locks a file while it lives, so others on its host see its death at once."""

import fcntl
import os
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _boot() -> str:
    # A lock on a shared disk, or from before a reboot, says nothing of this host's processes.
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


class LivenessLock:
    """It does nothing if there is no private folder for the files. Then only leases show deaths."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._changing = threading.RLock()
        self._held: Path | None = None
        self._boot = _boot()
        self._folder: Path | None = None
        _locks.add(self)
        with suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"jobledger-relays-{os.getuid()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
            # Whoever can write here could make a live relay look dead.
            if found.st_uid == os.getuid() and not found.st_mode & 0o077:
                self._folder = folder

    def hold(self, incarnation: str) -> None:
        """Call this before the incarnation is in the database, where others learn its name."""
        self.release()
        if path := self._path(incarnation):
            with self._changing, suppress(OSError):
                self._descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
                self._held = path
                try:
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                except OSError:
                    self.release()

    def release(self) -> None:
        with self._changing:
            # Delete the file first: a file that exists and is unlocked means that its relay has
            # died.
            if self._held is not None and self._descriptor is not None:
                self._held.unlink(missing_ok=True)
                descriptor, self._held, self._descriptor = self._descriptor, None, None
                os.close(descriptor)

    def _drop_in_fork(self) -> None:
        """Otherwise a fork that outlives its relay would make the relay look alive."""
        self._changing = threading.RLock()
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
        self._held = self._descriptor = None

    @contextmanager
    def shared(self) -> Iterator[list[int]]:
        """Copies of the lock for a child process, so the relay looks alive until that ends too."""
        with self._changing:
            copies = [] if self._descriptor is None else [os.dup(self._descriptor)]
        try:
            yield copies
        finally:
            for copy in copies:
                os.close(copy)

    def find_dead(self, incarnations: Iterable[str]) -> list[str]:
        dead = []
        for incarnation in incarnations:
            if path := self._path(incarnation):
                with suppress(OSError), path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if os.fstat(file.fileno()).st_nlink:
                        dead.append(incarnation)
        return dead

    def forget(self, incarnations: Iterable[str]) -> None:
        for incarnation in incarnations:
            if path := self._path(incarnation):
                path.unlink(missing_ok=True)

    def _path(self, incarnation: str) -> Path | None:
        return self._folder and self._folder / f"{self._boot}.{incarnation}"


_locks: weakref.WeakSet[LivenessLock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _locks:
        lock._drop_in_fork()


os.register_at_fork(after_in_child=_after_fork)
