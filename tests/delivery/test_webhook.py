import asyncio
import base64
import time
from email.utils import formatdate
from urllib.parse import unquote

import pytest
import standardwebhooks
import trustme
from aiohttp import web

from jobledger.delivery import Webhook
from jobledger.errors import InvalidRequest
from tests.delivery.sending import (
    AWKWARD_JSON,
    AWKWARD_KEY,
    LARGEST_JSON,
    assert_keeps_secrets,
    message,
)
from tests.delivery.servers import HOST, PASSWORD, HttpReceiver
from tests.web.tls_proxy import forward, listening, tls_proxy

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
OTHER_SECRET = "whsec_" + base64.b64encode(bytes(range(1, 25))).decode()
TARGET = f"/hooks/{PASSWORD}?token={PASSWORD}&sig=a%2Fb%3D"


@pytest.fixture
def webhook(receiver):
    return Webhook(receiver.url.replace("//", f"//me:{PASSWORD}@") + TARGET, secret=SECRET)


def verify(request, secret=SECRET):
    return standardwebhooks.Webhook(secret).verify(request.body, request.headers)


def test_the_reference_library_accepts_the_request(sender, receiver, webhook):
    sent = message(key=AWKWARD_KEY, json=AWKWARD_JSON)
    sender.send(webhook, sent)
    [request] = receiver.requests
    assert verify(request) == {
        "type": "order.paid",
        "timestamp": "2026-03-04T05:06:07.890000+00:00",
        "data": sent.payload,
    }
    assert AWKWARD_JSON.encode() in request.body
    assert request.target == TARGET
    assert request.headers["webhook-id"] == sent.id
    assert unquote(request.headers["jobledger-key"]) == AWKWARD_KEY
    assert "x-injected" not in request.headers
    assert base64.b64decode(request.headers["authorization"][6:]).decode() == f"me:{PASSWORD}"
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        verify(request, OTHER_SECRET)


def test_each_of_several_secrets_signs(sender, receiver):
    sender.send(Webhook(receiver.url, secret=[SECRET, OTHER_SECRET]), message(json="7"))
    assert verify(receiver.requests[0])["data"] == 7
    assert verify(receiver.requests[0], OTHER_SECRET)["data"] == 7


@pytest.mark.parametrize("secret", [None, "", [], "whsec_QUJD", f"whsec_{PASSWORD * 3}", "é" * 40])
def test_a_bad_secret_is_refused_without_being_quoted(secret):
    with pytest.raises(InvalidRequest, match="secret") as caught:
        Webhook("http://127.0.0.1", secret=secret)
    assert_keeps_secrets(caught.value)


def test_many_at_once_and_the_largest(sender, receiver, webhook):
    sent = [message(json=LARGEST_JSON), *(message(json=str(n)) for n in range(200))]
    sender.send(webhook, *sent)
    arrived = {each.headers["webhook-id"]: verify(each)["data"] for each in receiver.requests}
    assert arrived == {each.id: each.payload for each in sent}


@pytest.mark.parametrize("status", [301, 307, 404, 410, 500])
def test_any_other_status_fails_after_one_request(sender, receiver, webhook, status):
    receiver.answer_with(status, {"Location": TARGET}, text=f"no route for {TARGET}")
    error = sender.failure(webhook)
    assert f"answered {status}" in str(error)
    assert (error.retry_after, error.slow_down, error.pause) == (None, False, status == 410)
    assert len(receiver.requests) == 1


@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ("120", 120),
        ("9" * 5000, 86400),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 86400),
        ("Sun Nov  6 08:49:37 1994", 0),
        ("-5", None),
        ("nan", None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_retry_after_is_bounded(sender, receiver, webhook, header, wait):
    receiver.answer_with(429, {"Retry-After": header})
    assert sender.failure(webhook).retry_after == wait


def test_retry_after_as_a_date(sender, receiver, webhook):
    moment = int(time.time()) + 600
    receiver.answer_with(503, {"Retry-After": formatdate(moment, usegmt=True)})
    most = moment - time.time()
    wait = sender.failure(webhook).retry_after
    assert moment - time.time() <= wait <= most


def test_retries_start_within_seconds_and_end_after_about_three_days():
    for chance in (0, 1):
        waits = [Webhook.backoff.delay(n, chance) for n in range(1, Webhook.max_attempts)]
        assert waits[0] <= 5
        assert 2.7 < sum(waits) / 86400 < 3.3


def test_a_silent_receiver_times_out(sender, receiver):
    receiver.answer = lambda request: asyncio.Event().wait()
    webhook = Webhook(receiver.url + TARGET, secret=SECRET, timeout=0.1)
    assert "no answer within 0.1 s" in str(sender.failure(webhook))


@pytest.mark.parametrize("chunks", [0, 10_000], ids=["stalled", "huge"])
def test_a_body_without_end_is_dropped_and_the_status_counts(
    sender, receiver, webhook, chunks, monkeypatch
):
    monkeypatch.setattr("jobledger.delivery.webhook.MAX_RESPONSE_SECONDS", 60 if chunks else 0.05)
    written = []

    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for number in range(chunks):
            await response.write(b"x" * 65536)
            written.append(number)
        await asyncio.Event().wait()

    receiver.answer = endless
    sender.send(webhook, message())
    assert len(written) < 1000


def test_a_connection_is_reused_and_cookies_are_not(sender, receiver, webhook):
    receiver.answer_with(200, {"Set-Cookie": "a=b"}, text="x" * 50_000)
    sender.send(webhook, message())
    sender.send(webhook, message())
    first, second = receiver.requests
    assert first.client_port == second.client_port
    assert "cookie" not in second.headers


@pytest.mark.parametrize("reply", [b"", f"POST {TARGET}\r\n\r\n".encode()], ids=["none", "echo"])
def test_a_broken_answer_fails_with_no_hidden_retry(sender, receiver, webhook, reply):
    async def broken(request):
        request.transport.write(reply)
        request.transport.close()
        await asyncio.Event().wait()

    sender.send(webhook, message())
    receiver.answer = broken
    assert "no valid HTTP answer" in str(sender.failure(webhook))
    assert len(receiver.requests) == 2


def test_a_restart_of_the_receiver(sender, receiver, webhook):
    sent = message()
    sender.send(webhook, sent)
    receiver.stop()
    sender.failure(webhook, sent)
    assert "Cannot connect" in str(sender.failure(webhook, sent))
    receiver.start()
    sender.send(webhook, sent)
    assert [each.headers["webhook-id"] for each in receiver.requests] == [sent.id] * 2


def test_a_proxy_gets_the_request_and_its_own_password(sender, receiver):
    with HttpReceiver() as proxy:
        url = proxy.url.replace("//", f"//me:{PASSWORD}%40@")
        sender.send(Webhook(receiver.url + TARGET, secret=SECRET, proxy=url), message(json="7"))
    [request] = proxy.requests
    assert (request.target, verify(request)["data"]) == (receiver.url + TARGET, 7)
    login = base64.b64decode(request.headers["proxy-authorization"][6:]).decode()
    assert (login, receiver.requests) == (f"me:{PASSWORD}@", [])


def test_https_asks_for_a_tunnel_and_never_goes_round_the_proxy(sender, receiver):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    proxy = sender.run(asyncio.start_server(refuse, HOST, 0))
    url = f"http://me:{PASSWORD}@{HOST}:{proxy.sockets[0].getsockname()[1]}"
    secure = Webhook(receiver.url.replace("http", "https") + TARGET, secret=SECRET, proxy=url)
    assert "the proxy answered 407" in str(sender.failure(secure))
    assert asked[0].startswith(f"CONNECT {HOST}:{receiver.port} ".encode())
    assert b"proxy-authorization: basic" in asked[0].lower()
    proxy.close()
    plain = Webhook(receiver.url, secret=SECRET, proxy=url)
    assert "Cannot connect" in str(sender.failure(plain))
    assert receiver.requests == []


def test_a_relay_delivers_through_a_tunnel(ledger, receiver, python, tmp_path):
    """In a process of its own, since the client reads the trusted certificates at import."""
    program = """
        import os
        from jobledger import Ledger
        from jobledger.delivery import Webhook

        ledger = Ledger(schema=os.environ["SCHEMA"])
        for number, proxy in enumerate(os.environ["PROXIES"].split()):
            webhook = Webhook(os.environ["HOOK"], secret=os.environ["SECRET"], proxy=proxy)
            ledger.subscribe(f"s{number}", "t", webhook)
        ledger.publish("t", 7)
        ledger.relay().run(until_idle=True)
        ledger.close()
    """
    authority, asked = trustme.CA(), []
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")

    async def tunnel(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await forward(port, reader, writer)

    with (
        tls_proxy(receiver.port, authority) as port,
        listening(tunnel) as plain,
        tls_proxy(plain, authority) as secure,
    ):
        proxies = f"http://me:{PASSWORD}@{HOST}:{plain} https://me:{PASSWORD}@{HOST}:{secure}"
        hook = f"https://{HOST}:{port}{TARGET}"
        python(program, HOOK=hook, SECRET=SECRET, PROXIES=proxies, SSL_CERT_FILE=str(trusted))
    assert [(each.target, verify(each)["data"]) for each in receiver.requests] == [(TARGET, 7)] * 2
    assert not any("proxy-authorization" in each.headers for each in receiver.requests)
    assert [head.split()[:2] for head in asked] == [[b"CONNECT", f"{HOST}:{port}".encode()]] * 2


@pytest.mark.parametrize("proxy", ["", 3128, f"socks5://{HOST}", f"http://me:1/{PASSWORD}@{HOST}"])
def test_a_bad_proxy_is_refused_without_being_quoted(receiver, proxy):
    with pytest.raises(InvalidRequest, match="proxy: ") as caught:
        Webhook(receiver.url, secret=SECRET, proxy=proxy)
    assert_keeps_secrets(caught.value)


def test_a_full_executor_holds_up_no_send(sender, receiver):
    with sender.full_executor():
        sender.send(Webhook(receiver.url.replace(HOST, "localhost"), secret=SECRET), message())
    assert len(receiver.requests) == 1
