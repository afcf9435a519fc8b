import subprocess
import sys
from datetime import timedelta

import pytest

from jobledger.core.retry import Backoff
from jobledger.delivery import Amqp, Celery, Destination, RedisStream, Webhook
from jobledger.errors import InvalidRequest
from tests.delivery.sending import assert_keeps_secrets, message
from tests.delivery.servers import PASSWORD

SECRET = "whsec_" + "QUJD" * 8
BUILDERS = {
    "webhook": ("aiohttp", "https", lambda url: Webhook(url, secret=SECRET)),
    "redis": ("redis", "redis", lambda url: RedisStream(url, "events")),
    "amqp": ("aiormq", "amqp", Amqp),
    "celery": ("celery", "amqp", lambda url: Celery(url, "record")),
}


class Collect(Destination):
    async def send(self, message):
        self.last = message.payload


def test_a_subclass_needs_only_send(sender):
    destination = Collect()
    sender.send(destination, message(json='{"a": 1}'))
    assert destination.last == {"a": 1}


def test_keywords_override_the_class_defaults():
    own = Collect(max_attempts=2, backoff=Backoff(first=9), timeout=timedelta(minutes=1))
    assert (own.max_attempts, own.backoff.first, own.timeout) == (2, 9, 60)
    assert Collect().timeout == 30


@pytest.mark.parametrize(
    "option", [{"max_attempts": 0}, {"backoff": -5}, {"timeout": 0}, {"timeout": float("nan")}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        Collect(**option)


def test_importing_loads_no_client():
    code = "import sys, jobledger.delivery; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "redis", "aiormq", "celery", "kombu", "yarl"} & set(loaded)
    assert "confluent_kafka" not in loaded


@pytest.mark.parametrize("extra", BUILDERS)
def test_a_missing_client_names_its_extra(extra, monkeypatch):
    module, scheme, build = BUILDERS[extra]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InvalidRequest, match=rf"jobledger\[{extra}\]"):
        build(f"{scheme}://127.0.0.1")


@pytest.mark.parametrize("extra", BUILDERS)
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("ftp://me:{password}@127.0.0.1", "must start with"),
        ("{scheme}://me:{password}@", "host and port"),
        ("{scheme}://me:{password}/x@127.0.0.1", "percent-encode"),
        ("{scheme}://me:{password}@127.0.0.1:99999", "host and port"),
        ("{scheme}://me:{password}@127.0.0.1\n", "control character"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(extra, template, cause):
    _, scheme, build = BUILDERS[extra]
    with pytest.raises(InvalidRequest, match=cause) as caught:
        build(template.format(scheme=scheme, password=PASSWORD))
    assert_keeps_secrets(caught.value)


@pytest.mark.parametrize("extra", BUILDERS)
def test_repr_hides_the_password(extra):
    _, scheme, build = BUILDERS[extra]
    assert PASSWORD not in repr(build(f"{scheme}://me:{PASSWORD}@127.0.0.1"))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Webhook(None, secret=SECRET), "must be a string"),
        (lambda: RedisStream("redis://127.0.0.1/events", "s"), "database number"),
        (lambda: RedisStream("redis://127.0.0.1?colour=red", "s"), "colour"),
        (lambda: RedisStream("redis://127.0.0.1", ""), "stream"),
        (lambda: RedisStream("redis://127.0.0.1", "s", maxlen=0), "maxlen"),
        (lambda: Amqp("amqp://me:12/34@127.0.0.1"), "percent-encode"),
        (lambda: Amqp("amqp://127.0.0.1", "a*b"), "exchange name"),
        (lambda: Amqp("amqp://127.0.0.1", routing_key="é" * 128), "routing_key"),
        (lambda: Celery("amqp://127.0.0.1", ""), "task"),
    ],
)
def test_a_bad_argument_is_named(build, cause):
    with pytest.raises(InvalidRequest, match=cause):
        build()
