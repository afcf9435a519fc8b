"""Tasks for an existing Celery fleet."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack
from urllib.parse import urlsplit

from jobledger.checks import check_count, check_name
from jobledger.delivery.celery_producers import Link, Producers
from jobledger.delivery.client import ClientDestination, Url, require_client, split_broker_url
from jobledger.delivery.destination import DeliveryOptions, Message
from jobledger.errors import DeliveryError, InvalidRequest
from jobledger.tracing import trace_headers

# The transports that are known to wait for their broker's answer.
ACKNOWLEDGING_DRIVERS = ("py-amqp", "redis")


class Celery(ClientDestination[Producers]):
    """Sends each message to a Celery task, through RabbitMQ or Redis. Needs `jobledger[celery]`.

        ledger.subscribe("mail", "order.paid", Celery(app, "shop.send_receipt"))

    - `app`: a broker URL, or your Celery app, which routes the task as `delay()` would.
    - `task`: the Celery task's name. It gets the payload, and its ID is the message's ID.
    - `queue`: the Celery queue, in place of the app's route.
    - `as_kwargs`: pass the payload's fields as keyword arguments.
    - `connections`: the most connections to the broker, each with a thread.

    A message is delivered once the broker has it. The other options are those of `Destination`.
    """

    def __init__(
        self,
        app: Any,
        task: str,
        *,
        queue: str | None = None,
        as_kwargs: bool = False,
        connections: int = 32,
        **options: Unpack[DeliveryOptions],
    ) -> None:
        require_client("celery", extra="celery")
        import celery

        if isinstance(app, celery.Celery):
            self._app, self._url, secrets = app, None, []
        else:
            secrets = split_broker_url(app, "amqp", "amqps", "redis", "rediss").passwords
            # Pass the URL to each connection: CELERY_BROKER_URL would override the app's setting.
            self._app, self._url = celery.Celery(set_as_current=False), app
        self._task = check_name("task", task)
        self._route = {} if queue is None else {"queue": check_name("queue", queue)}
        self._as_kwargs = as_kwargs
        self._importing, self._has_imported = threading.Lock(), False
        self._size = check_count("connections", connections)
        broker = self._checked_broker()
        for failover_url in broker.alt:
            secrets += Url(*urlsplit(failover_url)).passwords
        super().__init__(task, [*secrets, broker.password], **options)

    def _checked_broker(self) -> Any:
        try:
            broker = self._new_connection()
            if broker.transport.driver_name in ACKNOWLEDGING_DRIVERS:
                return broker
            cause = "its transport may not wait for an acknowledgement"
        except Exception as error:
            cause = f"its URL or transport could not be loaded ({type(error).__name__})"
        raise InvalidRequest(
            f"the Celery broker must be RabbitMQ, or Redis with 'jobledger[redis]': {cause}"
        )

    def _new_connection(self) -> Any:
        # Our own connections, as the app's pool does not ask RabbitMQ for confirms by default.
        waits = ("read_timeout", "write_timeout", "socket_timeout", "socket_connect_timeout")
        options = {"confirm_publish": True, "max_retries": 0, **dict.fromkeys(waits, self.timeout)}
        return self._app.connection_for_write(self._url, transport_options=options)

    def _explain(self, error: BaseException) -> str:
        # Celery wraps the transport's error in one that may have no text.
        return super()._explain(error.__cause__ or error)

    def _uses_executor(self, loop: asyncio.AbstractEventLoop) -> bool:
        return False

    def _new_client(self) -> Producers:
        return Producers(self._new_connection, self._size, self.timeout)

    async def _deliver(self, client: Producers, message: Message) -> None:
        trace = trace_headers()  # Here, because the producer's thread has no context.
        await client.run(message.id, lambda link: self._publish(link, message, trace))

    def _sender(self, link: Link) -> Callable[..., object]:
        by_name = partial(self._app.send_task, self._task)
        if self._url is not None:
            # To declare a queue that exists, one must know its type and arguments.
            queue = self._route.get("queue", self._app.conf.task_default_queue)
            return partial(by_name, declare=[]) if link.finds_queue(queue) else by_name
        # Use the task object, which has its own queue and priority. A process that is not a Celery
        # worker may not have imported it yet.
        with self._importing:
            if not self._has_imported and self._task not in self._app.tasks:
                self._app.loader.import_default_modules()
            self._has_imported = True
        task = self._app.tasks.get(self._task)
        return by_name if task is None else task.apply_async

    def _publish(self, link: Link, message: Message, trace: dict[str, str]) -> None:
        payload = message.payload
        if self._as_kwargs and not isinstance(payload, dict):
            raise DeliveryError("as_kwargs needs a payload that is a JSON object")
        self._sender(link)(
            args=() if self._as_kwargs else (payload,),
            kwargs=payload if self._as_kwargs else None,
            task_id=message.id,
            producer=link.producer,
            retry=False,
            mandatory=True,
            timeout=self.timeout,
            # The keyword keeps this process from subscribing to the result; clearing its header
            # leaves the worker to store the result or not, as the task says.
            ignore_result=True,
            headers={
                "ignore_result": None,
                "jobledger_topic": message.topic,
                "jobledger_key": message.key,
                **trace,
            },
            **self._route,
        )
