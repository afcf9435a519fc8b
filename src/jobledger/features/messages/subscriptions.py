"""Topics and subscriptions. A message is a job that routing settles; a delivery is a job too."""

import inspect
import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json, to_json

from jobledger.delivery import Destination, Message
from jobledger.engine.store import UNSET
from jobledger.engine.submit.requests import Request, encode_options, with_options
from jobledger.errors import InvalidRequest
from jobledger.features.messages.pausing import Sender
from jobledger.options import rules_from
from jobledger.registry import RESERVED_PREFIXES, Registry, TaskSpec, importing_module, task_spec
from jobledger.signatures import Signature

TOPIC, DELIVER = RESERVED_PREFIXES
# How many deliveries one relay sends at once, for each subscription to a destination.
DELIVERIES = 64
REPORTS = ("job.done", "job.failed", "job.cancelled")

_WORD = r"[A-Za-z0-9_-]+"
_TOPIC = re.compile(rf"{_WORD}(\.{_WORD})*")
_PATTERN = re.compile(rf"({_WORD}|\*|#)(\.({_WORD}|\*|#))*")


def _check(what: str, value: Any, form: re.Pattern[str], example: str) -> None:
    if not isinstance(value, str) or len(value) > 200 or not form.fullmatch(value):
        raise InvalidRequest(
            f"{what} is at most 200 letters, digits, _ and -, in words joined by dots, such as "
            f"{example}; not {value!r}"
        )


def message_request(
    registry: Registry,
    topic: str,
    payload: Any,
    key: str | None,
    event_id: str | None,
    context: Any,
    group: Any,
) -> Request[None]:
    _check("a topic", topic, _TOPIC, "order.paid")
    if topic in REPORTS:
        raise InvalidRequest(f"only the ledger publishes {topic}; choose another topic")
    options = with_options(
        {"kind": "message", "task": TOPIC + topic, "queue": "messages"},
        {"key": key, "event_id": event_id},
    )
    if context is not UNSET:
        options = with_options(options, {"context": context})
    if group is not UNSET:
        options = with_options(options, {"group": group})
    return Request(encode_options(options), registry.any_json.encode(payload, ordered=True))


def read_message(envelope: str) -> Message:
    # The payload comes last, and is passed on as the text that was published.
    head, _, payload = envelope.partition(',"payload":')
    fields = from_json(head + "}")
    published = datetime.fromisoformat(fields["timestamp"]).astimezone(UTC)
    return Message(fields["id"], fields["topic"], fields["key"], published, payload[:-1])


def subscription_spec(
    registry: Registry,
    name: str,
    pattern: str,
    destination: Destination | TaskSpec,
    only_task: str | None,
) -> TaskSpec:
    _check("a subscription's name", name, _TOPIC, "billing")
    _check("a topic pattern", pattern, _PATTERN, "order.* (one word) or order.# (one or more)")
    if only_task is not None and not pattern.startswith("job."):
        raise InvalidRequest(f"task= narrows reports, such as job.failed; {pattern} is not one")
    extra_options: dict[str, Any] = {"pattern": pattern, "only_task": only_task, "own_pause": True}
    # It has its own workers, so that a destination that is down delays no other work.
    shared: dict[str, Any] = {"extra_options": extra_options, "has_own_pool": True}
    if isinstance(task := destination, TaskSpec):
        policy = task.rules.policy._replace(hold_on_failure=True)
        return replace(
            task,
            name=DELIVER + name,
            rules=replace(task.rules, policy=policy, expires=None),
            decode=read_message
            if task.bulk and task.bulk.row is Message
            else lambda envelope: _arguments(task.signature, read_message(envelope)),
            module=importing_module(),
            **shared,
        )
    if not isinstance(destination, Destination):
        raise InvalidRequest(
            f"a destination is a task or a jobledger.delivery.Destination, not a "
            f"{type(destination).__name__}"
        )
    if not inspect.iscoroutinefunction(destination.send):
        raise InvalidRequest(f"{type(destination).__name__}.send must be an async def")

    # Pausing the queue does not stop it: the user did not choose that queue, and these messages may
    # be the alerts about it.
    extra_options["ignores_queue_pause"] = True

    rules = rules_from(
        {
            "max_attempts": destination.max_attempts,
            "backoff": destination.backoff,
            "timeout": destination.timeout,
            "on_crash": "rerun",
            "on_failure": "hold",
        }
    )
    return replace(
        task_spec(DELIVER + name, rules, Sender(DELIVER + name, destination).send, registry.limits),
        decode=lambda envelope: {"message": read_message(envelope)},
        slots=DELIVERIES,
        close=destination.close,
        sends=True,
        **shared,
    )


def _arguments(signature: Signature, message: Message) -> Any:
    """A task's arguments from a message. Each parameter gets the payload's field of its name. If
    the task has one parameter and there is no such field, it gets the whole payload."""
    names = list(signature.parameters)
    if len(names) == 1 and signature.hints.get(names[0]) is Message:
        return {names[0]: message}
    payload = from_json(message.json)
    fields = payload if isinstance(payload, dict) else {}
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        fields = {name: fields[name] for name in names if name in fields}
        if len(names) == 1 and not fields:
            fields = {names[0]: payload}
    return signature.arguments.decode(to_json(fields).decode())
