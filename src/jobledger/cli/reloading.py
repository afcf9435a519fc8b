"""`jobledger relay --reload`: this process watches the code, and runs the relay as its child."""

import importlib.util
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import click

log = logging.getLogger("jobledger.relay")

# Set for the child, to the watcher's process ID.
WATCHER = "JOBLEDGER_WATCHER"
_TICK = 0.1


def is_watched() -> bool:
    """Whether this process is the watcher's child. If so, it stops once the watcher is gone."""
    if not (watcher := os.environ.pop(WATCHER, "")):
        return False

    def follow() -> None:
        while str(os.getppid()) == watcher:
            time.sleep(_TICK)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow, name="jobledger-reload", daemon=True).start()
    return True


class Watcher:
    """Restarts the relay at each change. It imports none of the application, which may raise."""

    def __init__(self) -> None:
        self._relay: subprocess.Popen[bytes] | None = None
        self._stopping = False

    def run(self) -> None:
        try:
            from watchfiles import PythonFilter, watch
        except ModuleNotFoundError as error:
            raise click.ClickException(
                f"--reload needs {error.name}; run: pip install 'jobledger[reload]'"
            ) from None
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._on_signal)
        folder, is_due = Path.cwd(), True
        log.info("watching the Python files in %s", folder)
        try:
            # The relay starts inside the loop, so that no change after its imports is missed.
            for changes in watch(
                folder,
                watch_filter=PythonFilter(),
                rust_timeout=int(_TICK * 1000),
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                if self._stopping:
                    break
                if changed := sorted({path for _, path in changes}):
                    log.info("%s changed; restarting the relay", os.path.relpath(changed[0]))
                    self._stop_relay()
                    _forget_bytecode(changed)
                    is_due = True
                elif is_due:
                    self._start_relay()
                    is_due = False
                elif self._relay and (status := self._relay.poll()) is not None:
                    log.error(
                        "the relay exited with %d; it starts again at the next change", status
                    )
                    self._relay = None
        finally:
            self._stop_relay()

    def _start_relay(self) -> None:
        # In a session of its own, or Ctrl-C would reach it twice and cut its grace short.
        self._relay = subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            env=os.environ | {WATCHER: str(os.getpid())},
            start_new_session=True,
        )

    def _stop_relay(self) -> None:
        if self._relay:
            self._relay.terminate()
            self._relay.wait()
            self._relay = None

    def _on_signal(self, *_: object) -> None:
        """At the first signal, the loop stops the relay. A second one cuts its grace short."""
        if self._stopping and self._relay:
            self._relay.terminate()
        self._stopping = True


def _forget_bytecode(paths: list[str]) -> None:
    """Python would miss a second edit in one second that kept the file's size."""
    for path in paths:
        try:
            Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)
        except OSError as error:
            log.warning("the relay may run an old version of %s: %s", path, error)
