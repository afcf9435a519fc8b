"""A real Postgres for a test session."""

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_SETTINGS = {"max_connections": 300, "max_prepared_transactions": 10}

logger = logging.getLogger(__name__)


@contextmanager
def postgres_url() -> Iterator[str]:
    """A `postgresql://` URL: `JOBLEDGER_TEST_URL`, else a container's, else a local server's.

    Setting `JOBLEDGER_PG_BIN` asks for those binaries, so no container is tried. Whatever is
    started here is removed on leaving.
    """
    with ExitStack() as cleanup:
        yield _from_environment() or _in_container(cleanup) or _from_binaries(cleanup)


def free_port() -> int:
    """A loopback port that nothing listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
        # This leaves the port in TIME_WAIT. For a minute the system then picks it for no one else,
        # though a server that names it can bind it.
        with socket.create_connection(address):
            probe.accept()[0].close()
        return int(address[1])


def _from_environment() -> str | None:
    url = os.environ.get("JOBLEDGER_TEST_URL")
    return "postgresql://" + url.split("://", 1)[-1] if url else None


def _in_container(cleanup: ExitStack) -> str | None:
    if os.environ.get("JOBLEDGER_PG_BIN"):
        return None
    try:
        from testcontainers.community.postgres import PostgresContainer

        container = PostgresContainer("postgres:18", password=secrets.token_hex(16), driver=None)
        container.with_command([f"--{name}={value}" for name, value in _SETTINGS.items()])
        return str(cleanup.enter_context(container).get_connection_url())
    except Exception as error:  # No package, engine or image: each fails in its own way.
        logger.info("no Postgres container, so using local binaries: %s", error)
        return None


def _from_binaries(cleanup: ExitStack) -> str:
    from jobledger.db.postgres_server import PostgresServer  # Needs a Unix.

    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jobledger-test-"))
    server = PostgresServer(Path(folder), settings=_SETTINGS, port=free_port())
    cleanup.callback(server.stop, "immediate")
    server.start()
    return server.url
