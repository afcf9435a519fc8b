"""A loopback proxy that ends TLS, and tells the server nothing of it."""

import asyncio
import ssl
from contextlib import closing, contextmanager, suppress
from functools import partial

import trustme
from anyio.from_thread import start_blocking_portal


@contextmanager
def tls_proxy(target_port, authority=None):
    """Gives its own port."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    (authority or trustme.CA()).issue_cert("127.0.0.1").configure_cert(context)

    with listening(partial(forward, target_port), context) as port:
        yield port


async def forward(target_port, reader, writer):
    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    their_reader, their_writer = await asyncio.open_connection("127.0.0.1", target_port)
    with suppress(asyncio.CancelledError):
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))


@contextmanager
def listening(serve, context=None):
    async def listen():
        return await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)

    with start_blocking_portal() as portal:
        server = portal.call(listen)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            portal.call(server.close)
