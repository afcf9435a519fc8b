"""Records in a Kafka topic."""

import asyncio
import logging
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Unpack

from jobledger.checks import MAX_COUNT
from jobledger.db.own_threads import in_own_thread
from jobledger.delivery.client import ClientDestination, require_client
from jobledger.delivery.destination import DeliveryOptions, Message
from jobledger.errors import DeliveryError, InvalidRequest
from jobledger.tracing import trace_headers

log = logging.getLogger("jobledger.delivery")

# How soon the producer's thread sees that it is to end, in seconds.
POLL = 0.1

_SERVER = re.compile(r"(\[[\da-fA-F:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?", re.A)
_SECRET = re.compile(r"password|secret|passphrase|key\.pem|jaas|oauthbearer\.config")
_DEFAULTS = {
    "client.id": "jobledger",
    # The Java client's partitioner, so that a key gets the same partition from either client.
    "partitioner": "murmur2_random",
    # Above any payload, so that the topic's own limit decides.
    "message.max.bytes": 65 * 1024 * 1024,
    "logger": log,
}
# The settings that `config` may not change, and why.
_RESERVED = {
    name: reason
    for reason, names in {
        "pass the servers as the first argument": "bootstrap.servers metadata.broker.list",
        "pass timeout= instead": "message.timeout.ms delivery.timeout.ms",
        "a delivery is one idempotent write that every replica in sync has acknowledged": (
            "acks request.required.acks enable.idempotence transactional.id default.topic.config"
        ),
        "the destination reads the producer's reports itself": (
            "delivery.report.only.error on_delivery error_cb"
        ),
    }.items()
    for name in names.split()
}


class _Producer:
    """A producer and the thread that serves its reports. A fatal error ends both."""

    def __init__(self, config: dict[str, Any]) -> None:
        # The client's latest connection error. A record's own error does not include it.
        self.trouble = ""
        self.is_over = False
        self._made = Future[Any]()
        self._made.set_running_or_notify_cancel()
        self._thread = threading.Thread(
            target=self._serve, args=[config], name="jobledger-kafka", daemon=True
        )
        self._thread.start()

    def _serve(self, config: dict[str, Any]) -> None:
        from confluent_kafka import Producer

        try:
            # Here, since it may read certificates or wait for a token.
            producer = Producer(config | {"error_cb": self._note})
        except Exception as error:
            self.is_over = True
            self._made.set_exception(error)
            return
        self._made.set_result(producer)
        try:
            while not self.is_over:
                producer.poll(POLL)
        except Exception as error:
            self.is_over, self.trouble = True, _text_of(error)
        # Every record that is left gets its report, as a failure.
        producer.purge()
        with suppress(Exception):
            producer.flush(1)
        self._made = Future()
        self._made.set_exception(ConnectionError(self.trouble or "the producer is closed"))

    def _note(self, error: Any) -> None:
        if error.name() != "_ALL_BROKERS_DOWN" or not self.trouble:
            self.trouble = error.str()

    async def produce(self, topic: str, **record: Any) -> Any:
        """Returns the error in its report, or None."""
        made, report = self._made, Future[Any]()
        report.set_running_or_notify_cancel()
        producer = made.result() if made.done() else await asyncio.wrap_future(made)
        producer.produce(topic, **record, on_delivery=lambda error, _: report.set_result(error))
        return await asyncio.wrap_future(report)

    async def close(self) -> None:
        self.is_over = True
        await in_own_thread(self._thread.join)


class _Client:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._producer = config, _Producer(config)

    @property
    def producer(self) -> _Producer:
        if self._producer.is_over:
            self._producer = _Producer(self._config)
        return self._producer

    async def close(self) -> None:
        await self._producer.close()


class Kafka(ClientDestination[_Client]):
    """Writes each message to a Kafka topic. Needs `jobledger[kafka]`.

        ledger.subscribe("log", "order.*", Kafka("kafka.example:9092", "orders"))

    - `servers`: "host:port", or several in a list or joined by commas.
    - `topic`: the Kafka topic. By default, the one with the name of the message's topic.
    - `config`: librdkafka's other settings, such as those for TLS and SASL.

    A message is delivered once all in-sync replicas have it. The other options are those of
    `Destination`.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        **options: Unpack[DeliveryOptions],
    ) -> None:
        require_client("confluent_kafka", extra="kafka")
        servers, given = _check_servers(servers), _check_names({} if config is None else config)
        secrets = [str(value) for name, value in given.items() if _SECRET.search(name)]
        super().__init__(servers, secrets, **options)
        if topic is not None and not _is_topic(topic):
            raise InvalidRequest(
                f"a Kafka topic is 1 to 249 ASCII letters, digits, ., _ or -, not {topic!r}"
            )
        self._topic = topic
        # Time out in the client before the attempt does. Its error then gives the cause, and no
        # copy of the record stays queued for the next attempt.
        patience = min(max(int(self.timeout * 800), 10), MAX_COUNT)
        own = {
            "enable.idempotence": True,
            "acks": "all",
            "message.timeout.ms": patience,
            "topic.metadata.propagation.max.ms": min(patience // 2, 30_000),
        }
        self._config = _DEFAULTS | own | given
        self._try_config()
        self._config["bootstrap.servers"] = servers

    def _try_config(self) -> None:
        """Checks the config without connecting. Credentials are left out: only relays need them."""
        from confluent_kafka import Producer

        for_relays = ("ssl.", "sasl.", "security.", "oauth_cb")
        config = {name: it for name, it in self._config.items() if not name.startswith(for_relays)}
        try:
            Producer(config | {"log_level": 0})
            return
        except Exception as error:
            cause = self._explain(error)
        raise InvalidRequest(f"the Kafka config is not valid: {cause}")

    def _explain(self, error: BaseException) -> str:
        return self._without_secrets(_text_of(error))

    def _uses_executor(self, loop: asyncio.AbstractEventLoop) -> bool:
        return False

    def _new_client(self) -> _Client:
        return _Client(self._config)

    async def _deliver(self, client: _Client, message: Message) -> None:
        headers = {
            "content-type": "application/json",
            "jobledger-id": message.id,
            "jobledger-topic": message.topic,
            "jobledger-timestamp": message.timestamp.isoformat(),
            **trace_headers(),
        }
        producer, topic = client.producer, self._topic or message.topic
        error = await producer.produce(topic, key=message.key, value=message.json, headers=headers)
        if error is not None:
            trouble = f" ({producer.trouble})" if producer.trouble else ""
            raise DeliveryError(self._without_secrets(f"topic {topic}: {error.str()}{trouble}"))
        producer.trouble = ""


def _text_of(error: BaseException) -> str:
    from confluent_kafka import KafkaError

    cause = error.args[0] if error.args else None
    return cause.str() if isinstance(cause, KafkaError) else f"{type(error).__name__}: {error}"


def _is_topic(topic: object) -> bool:
    return isinstance(topic, str) and bool(re.fullmatch(r"(?!\.\.?$)[\w.-]{1,249}", topic, re.A))


def _check_servers(servers: object) -> str:
    """No error quotes them, since a mistaken URL may hold a password."""
    listed = servers.split(",") if isinstance(servers, str) else servers
    if isinstance(listed, list | tuple) and listed:
        found = [_SERVER.fullmatch(each.strip()) for each in listed if isinstance(each, str)]
        valid = [each[0] for each in found if each and 0 < int(each["port"] or 9092) < 65536]
        if len(valid) == len(listed):
            return ",".join(valid)
    raise InvalidRequest(
        "servers must be host:port, or several with commas between; TLS, a user and a password go "
        "in config, as security.protocol, sasl.username and sasl.password"
    )


def _check_names(config: object) -> dict[str, Any]:
    if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
        raise InvalidRequest("config must be a dict of librdkafka's settings, by name")
    for name in config:
        if reason := _RESERVED.get(name) or _RESERVED.get(name.removeprefix("topic.")):
            raise InvalidRequest(f"leave {name} out of config: {reason}")
    return dict(config)
