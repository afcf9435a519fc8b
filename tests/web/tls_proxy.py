"""A loopback proxy that ends TLS, and tells the server nothing of it."""

import asyncio
import ssl
from contextlib import closing, contextmanager, suppress

import trustme
from anyio.from_thread import start_blocking_portal


@contextmanager
def tls_proxy(target_port):
    """Gives its own port."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", target_port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    async def listen():
        return await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)

    with start_blocking_portal() as portal:
        server = portal.call(listen)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            portal.call(server.close)
