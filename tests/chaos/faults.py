"""The faults, and a seeded plan of them.

Each target has a lane that takes its faults one at a time, so faults on different targets overlap.
"""

import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.chaos.records import grouped
from tests.chaos.rig import DESTINATIONS, LEASE, RELAYS

_BRIEF = (0.05, LEASE * 0.4)
_PAST_LEASE = (LEASE * 1.5, LEASE * 2)
_WAIT_FOR_TRAFFIC = 5


class Kind(NamedTuple):
    """`inject(target, seconds)` returns once healed; False means that it found nothing to hit."""

    target: str
    per_thousand: int
    inject: Callable
    seconds: tuple[float, float] = (0, 0)


class Fault(NamedTuple):
    # The share of the jobs that is submitted before it.
    due: float
    kind: str
    seconds: float


def _end(number):
    return lambda relay, _: relay.end(number)


def _freeze(relay, seconds):
    relay.signal(signal.SIGSTOP)
    time.sleep(seconds)
    relay.signal(signal.SIGCONT)


def _crash_postgres(postgres, seconds):
    postgres.stop("immediate")
    time.sleep(seconds)
    postgres.start()


def _restart(server, seconds):
    server.stop()
    time.sleep(seconds)
    server.start()


def _cut(proxy, _):
    proxy.cut()


def _stall(proxy, seconds):
    proxy.stall()
    time.sleep(seconds)
    proxy.heal()


def _leave_half_open(proxy, seconds):
    proxy.black_hole()
    time.sleep(seconds)  # Keeps the lane's next cut from coming to the rescue.


def _drop_reply(match):
    def inject(proxy, _):
        sprung = proxy.drop_next_reply(match).wait(_WAIT_FOR_TRAFFIC)
        proxy.disarm()
        return sprung

    return inject


KINDS = {
    "kill": Kind("relay", 50, _end(signal.SIGKILL)),
    "terminate": Kind("relay", 20, _end(signal.SIGTERM)),
    "freeze": Kind("relay", 200, _freeze, _BRIEF),
    "freeze-past-lease": Kind("relay", 30, _freeze, _PAST_LEASE),
    "postgres-crash": Kind("postgres", 20, _crash_postgres),
    "postgres-outage": Kind("postgres", 2, _crash_postgres, (LEASE * 2, LEASE * 3)),
    "cut": Kind("link", 180, _cut),
    "stall": Kind("link", 160, _stall, _BRIEF),
    "stall-past-lease": Kind("link", 20, _stall, _PAST_LEASE),
    "half-open": Kind("link", 12, _leave_half_open, (LEASE, 12)),
    "lost-claim-reply": Kind("link", 70, _drop_reply(b'"quota"')),
    "lost-settle-reply": Kind("link", 70, _drop_reply(b'"by_run": true')),
    "lost-commit-reply": Kind("link", 70, _drop_reply(b"COMMIT\0")),
    "lost-submit-reply": Kind("submitter", 30, _drop_reply(b'"event_id"')),
    "lost-submit-commit-reply": Kind("submitter", 30, _drop_reply(b"COMMIT\0")),
    "submitter-cut": Kind("submitter", 10, _cut),
    "webhook-restart": Kind("webhook", 13, _restart, (0, 1)),
    "redis-restart": Kind("redis", 10, _restart, (0, 1)),
    "rabbitmq-restart": Kind("rabbitmq", 3, _restart),
}


def plan_lanes(random, count, kinds, destinations):
    """Each lane's faults, in order. Every kind comes once, as far as the count allows."""
    absent = set(DESTINATIONS) - set(destinations)
    kinds = [kind for kind in kinds if KINDS[kind].target not in absent]
    weights = [KINDS[kind].per_thousand for kind in kinds]
    chosen = kinds[:count] + random.choices(kinds, weights, k=max(0, count - len(kinds)))
    random.shuffle(chosen)

    def lane(fault):
        target = KINDS[fault.kind].target
        return target, random.randrange(RELAYS) if target in ("relay", "link") else None

    faults = [
        Fault((number + 1) / (count + 1), kind, random.uniform(*KINDS[kind].seconds))
        for number, kind in enumerate(chosen)
    ]
    return dict(grouped(faults, lane))


def inject(rig, lane, fault):
    """Whether the fault took place. One aimed at a relay waits until it starts a handler."""
    target, number = lane
    if number is None:
        victim = {"postgres": rig.postgres, "submitter": rig.submitter_proxy, **rig.destinations}[
            target
        ]
    else:
        relay = rig.relays[number]
        if not _is_at_work(relay):
            return False
        victim = relay if target == "relay" else relay.proxy
    return KINDS[fault.kind].inject(victim, fault.seconds) is not False


def _is_at_work(relay):
    deadline = time.monotonic() + _WAIT_FOR_TRAFFIC
    with relay.journal.open("rb") as journal:
        journal.seek(0, os.SEEK_END)
        while time.monotonic() < deadline:
            time.sleep(0.01)
            if b"began" in journal.read() and relay.has_begun:
                return True
    return False
