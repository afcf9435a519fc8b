"""Threads for the blocking parts of the ledger's async calls, such as looking up a host's name.

The event loop's own executor is not used, because handlers can fill it.
"""

import asyncio
import contextvars
import ipaddress
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")


def start_thread(function: Callable[[], T], name: str) -> Future[T]:
    """Call the function in a new daemon thread, with a copy of the caller's context."""
    answer = Future[T]()
    answer.set_running_or_notify_cancel()

    def work() -> None:
        try:
            answer.set_result(function())
        except BaseException as error:
            answer.set_exception(error)

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=[work], name=name, daemon=True).start()
    return answer


async def in_own_thread(function: Callable[[], T]) -> T:
    return await asyncio.wrap_future(start_thread(function, "jobledger-call"))


async def connect_async(driver: Any, **settings: Any) -> Any:
    """Connect, after looking up the hosts' addresses ourselves: psycopg would use the executor."""

    def listed(name: str) -> list[str]:
        return str(settings.get(name, os.environ.get(f"PG{name.upper()}")) or "").split(",")

    hosts, ports = listed("host"), listed("port")
    ports = ports * len(hosts) if len(ports) == 1 else ports
    if any(map(_is_name, hosts)) and not any(listed("hostaddr")) and len(ports) == len(hosts):
        found = await in_own_thread(partial(_look_up, hosts, ports))
        for name, column in zip(
            ("host", "hostaddr", "port"), zip(*found, strict=True), strict=True
        ):
            settings[name] = ",".join(column)
    return await driver.connect(**settings)


def _is_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host[:1] not in ("", "/", "@")
    return False


def _look_up(hosts: list[str], ports: list[str]) -> list[tuple[str, str, str]]:
    """A host, address and port for each try. A host that has no address is passed over."""
    found, failure = [], ""
    for host, port in zip(hosts, ports, strict=True):
        if not _is_name(host):
            found.append((host, "", port))
            continue
        try:
            entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            failure = f"failed to resolve host {host!r}: {error}"
        else:
            found += [(host, str(entry[4][0]), port) for entry in entries]
    if not found:
        raise psycopg.OperationalError(failure)
    return found
