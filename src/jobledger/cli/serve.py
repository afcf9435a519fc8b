"""The command `serve`."""

import os
import resource
import secrets
import socket
from contextlib import suppress

import click

from jobledger.cli.options import ledger_for, log_format_option, schema_option, url_option
from jobledger.cli.output import log_to_stderr

# How long open requests may go on after SIGTERM. The API ends long polls and streams at once.
SHUTDOWN_SECONDS = 5
# Longer than the idle timeouts of common proxies and the heartbeat intervals of agents.
KEEP_ALIVE_SECONDS = 75
PORT = click.IntRange(0, 65535)


@click.command()
@click.argument("target", metavar="[MODULE:LEDGER]", required=False)
@url_option
@schema_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, type=PORT, show_default=True, help="0 picks a free port.")
@click.option("--prefix", default="", metavar="PATH", help="Serve under this path, such as /ops.")
@log_format_option
def serve(
    target: str | None,
    url: str | None,
    schema: str,
    host: str,
    port: int,
    prefix: str,
    log_format: str,
) -> None:
    """Serve the dashboard, the metrics and the JSON API.

    The token is JOBLEDGER_TOKEN. If that is not set, a new one is made and printed.
    `jobledger token create` makes others, with less access.
    """
    try:
        import uvicorn

        from jobledger.web import create_app
        from jobledger.web.proxies import check_prefix, under_prefix
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"serve needs {error.name}; run: pip install 'jobledger[web]'"
        ) from None

    ledger = ledger_for(target, url, schema)
    given_token = os.environ.get("JOBLEDGER_TOKEN")
    token = given_token or secrets.token_urlsafe(24)
    if not target:
        ledger.admin.check_exists()
    prefix = check_prefix(prefix)
    app = under_prefix(create_app(ledger, token), prefix)
    ledger.admin.check_schema()
    log_to_stderr("INFO", log_format)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        # A URL may contain keys, event IDs or a token that someone pasted there.
        access_log=False,
        server_header=False,
        ws="none",
        backlog=4096,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    _allow_many_connections()
    with _listen(host, port) as listener:
        address = f"[{host}]" if ":" in host else host
        click.echo(f"Serving on http://{address}:{listener.getsockname()[1]}{prefix}/")
        if not given_token:
            click.echo(f"Token: {token}")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _allow_many_connections() -> None:
    """Each outside agent keeps one open, and the usual limit is about a thousand."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise click.ClickException(
            f"cannot listen: {error.strerror}; choose another --host or --port"
        ) from None
    # Connections inherit it; asyncio does not set it for a socket that it was handed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
