"""Submits a seeded mix of work, and keeps its own record of what was accepted."""

import heapq
import time
from collections import deque
from functools import partial
from itertools import count

import psycopg

from jobledger import Busy, DatabaseUnavailable
from tests.chaos import app
from tests.chaos.records import GROUP_CONCURRENCY, GROUPS, Order, grouped

# For each sort of work: its share of a thousand orders, its tasks, and how many keys it has.
WORK = {
    "plain": (452, ["in_thread", "in_coroutine", "in_coroutine"], 0),
    "child": (4, ["in_child"], 0),
    "write": (60, ["writes_late", "writes_early"], 0),
    "late-write": (10, ["writes_late"], 0),
    "failure": (10, ["fails_once", "fails"], 0),
    "follow-up": (15, ["has_follow_up"], 0),
    "late-follow-up": (15, ["only_follows_up", "publishes", "follows_up_in_a_step"], 0),
    "late-record": (8, ["records_late"], 0),
    "child-record": (2, ["records_in_child"], 0),
    "late-bulk": (30, ["in_bulk"], 0),
    "steps": (12, ["has_steps", "has_async_steps"], 0),
    "workflow": (10, ["workflow"], 0),
    "keyed-workflow": (2, ["workflow"], 20),
    "cancel-workflow": (3, ["workflow"], 0),
    "dependant": (10, ["in_coroutine"], 0),
    "hold": (10, ["at_most_once"], 0),
    "keyed": (120, ["in_thread", "in_coroutine", "in_coroutine", "writes_late"], 100),
    "replace": (15, ["in_coroutine", "writes_late"], 10),
    "coalesce": (15, ["in_coroutine"], 5),
    "reject": (8, ["in_coroutine"], 3),
    "cancel": (10, ["writes_late", "writes_early"], 20),
    "cancel-running": (3, ["runs_until_stopped"], 0),
    "timeout": (6, ["overruns_once", "overruns"], 0),
    "delay": (20, ["in_coroutine"], 0),
    "wake": (10, ["in_coroutine"], 5),
    "concurrency": (15, ["few_at_once"], 0),
    "rate": (10, ["few_a_second"], 0),
    "group": (25, ["in_thread", "in_coroutine", "fails_once", "has_follow_up"], 0),
    "group-key": (10, ["in_coroutine", "writes_late"], 10),
    "group-concurrency": (20, ["few_in_a_group"], 0),
    "group-rate": (10, ["few_a_second_in_a_group"], 0),
    "stream": (5, ["streams"], 0),
    "batch": (40, ["in_thread", "in_coroutine", "in_coroutine", "fails"], 0),
    "message": (30, ["message"], 20),
}
# Where commits are lost these need an operator: a lost cancel, seal or signal must be made again.
NEEDS_EVERY_COMMIT = (
    *("hold", "cancel", "cancel-running", "batch"),
    *("workflow", "keyed-workflow", "cancel-workflow", "dependant"),
)
_OPTIONS = ("key", "on_busy", "delay", "wake", "group", "depends_on")
_LOST = (psycopg.OperationalError, DatabaseUnavailable)


class Submitter:
    """One transaction at a time, each settled before the next, so `n` is the order of commits."""

    def __init__(self, random, url, work, incidents):
        self._random, self._url, self._work, self._incidents = random, url, work, incidents
        self._weights = [WORK[sort][0] for sort in work]
        self._numbers = count(1)
        # What is to be done once there are so many orders: that count, a tie-breaker, and the call.
        self._later = []
        self._ties = count()
        self._wanted = deque()
        self._batches = count(1)
        self._batch, self._members = "batch-0", 0
        self._connection = None
        self.orders = []
        self.accepted = self.replays = 0
        app.ledger.configure(url)

    def add(self, task, seconds):
        """For other threads: have one job submitted beside the mix."""
        self._wanted.append(order := Order(next(self._numbers), task, seconds=seconds))
        return order

    def submit_until(self, enough, rate):
        began = time.monotonic()
        while not enough():
            time.sleep(max(0, began + self.accepted / rate - time.monotonic()))
            self._submit_bundle(self._random.randint(1, max(1, rate // 4)))
            while self._wanted:
                self._persist(self._at_once, orders := [self._wanted.popleft()])
                self._record(orders)
            while self._later and self._later[0][0] <= len(self.orders):
                heapq.heappop(self._later)[-1]()
        for *_, action in sorted(self._later):
            action()
        if self._members:
            self._seal()
        self._disconnect()

    def fill_groups(self):
        orders = [
            Order(next(self._numbers), "few_in_a_group", seconds=0.5, group=group, fills_group=True)
            for group in [f"group-{n}" for n in range(GROUPS)] * GROUP_CONCURRENCY
        ]
        self._persist(self._at_once, orders)
        self._record(orders)

    def _draw(self, sort):
        random, (_, tasks, keys) = self._random, WORK[sort]
        order = Order(next(self._numbers), random.choice(tasks))
        order.key = f"{sort}-{random.randrange(keys)}" if keys else None
        # Most are quick. The slow ones make sure that each fault finds runs under way.
        slow = sort.startswith("late-") or sort in (
            "cancel",
            "hold",
            "replace",
            "group-concurrency",
        )
        slow = slow or random.random() < 0.1
        order.seconds = round(random.uniform(0.1, 0.5) if slow else random.uniform(0, 0.01), 3)
        if sort in ("replace", "coalesce", "reject"):
            order.on_busy = sort
        elif sort.startswith("group"):
            order.group = f"group-{random.randrange(GROUPS)}"
        elif sort == "delay":
            order.delay = round(random.uniform(0.01, 2), 3)
        elif sort == "wake":
            order.delay, order.wake = 1, "alarm"
        elif sort == "batch":
            order.batch = self._batch
        elif sort in ("cancel", "cancel-workflow"):
            self._put_off(random.randrange(200), self.cancel, order)
        elif sort == "cancel-running":
            self._put_off(400, self.cancel, order)
        elif sort == "dependant":
            order.depends_on = [each.job_id for each in self.orders[-30:] if _will_be_done(each)]
        if order.task == "workflow":
            order.seconds = round(random.uniform(0, 0.5), 3)
            for value, after in enumerate(sorted(random.choices(range(400), k=2)), 1):
                self._put_off(after, self._send, order, value)
        return order

    def _put_off(self, by, action, order, *args):
        heapq.heappush(self._later, (order.n + by, next(self._ties), partial(action, order, *args)))

    def _send(self, order, value):
        if order.fate == "accepted":
            self._persist(app.ledger.job(order.job_id).send, "value", value, event_id=str(value))

    def _submit_bundle(self, size):
        random = self._random
        sorts = random.choices(self._work, self._weights, k=size)
        orders = [self._draw(sort) for sort in sorts]
        if members := [order for order in orders if order.batch]:
            self._add_to_batch(members)
        others = [order for order in orders if not order.batch]
        # Half of the time, what can go in a transaction of the ledger's own does.
        splits = random.random() < 0.5
        for part in grouped(others, lambda order: splits and _goes_with_others(order)).values():
            self._submit(part)

    def _submit(self, orders):
        random = self._random
        rolls_back, is_replayed = random.random() < 0.05, random.random() < 0.03
        if rolls_back:
            self._persist(self._in_transaction, orders, commit=False)
            for order in orders:
                order.fate, order.job_id = "rolled back", None
        else:
            together = all(map(_goes_with_others, orders))
            for _ in range(1 + is_replayed):
                self._persist(self._at_once if together else self._in_transaction, orders)
                # A replay could be accepted, out of turn, where the first try was refused.
                if any(order.fate == "refused" for order in orders):
                    break
        self._record(orders)

    def _add_to_batch(self, members):
        """With no event IDs, so that only the batch keeps a repeated `add` from doubling them."""
        requests = [getattr(app, order.task).request(order.n, order.seconds) for order in members]
        self._persist(app.ledger.batch(self._batch).add, requests)
        self._record(members)
        self._members += len(members)
        if self._random.random() < 0.1:
            self._seal()

    def _seal(self):
        order = Order(next(self._numbers), "final", batch=self._batch)
        then = app.final.request(order.n, self._batch, self._members)
        self._persist(app.ledger.batch(self._batch).seal, then)
        self._record([order])
        self._batch, self._members = f"batch-{next(self._batches)}", 0

    def _record(self, orders):
        for order in orders:
            order.acknowledged_at = time.time()
        self.orders += orders
        self.accepted += sum(order.fate == "accepted" for order in orders)

    def _persist(self, action, *args, **options):
        """Repeat it until it is answered. Event IDs settle what an unanswered try did."""
        for tries in count():
            try:
                return action(*args, **options)
            except _LOST:
                self.replays += not tries
                self._disconnect()
                time.sleep(0.05)

    def _at_once(self, orders, tx=None):
        jobs = app.ledger.submit_many(map(_request, orders), tx=tx)
        for order, job in zip(orders, jobs, strict=True):
            order.job_id = job.id
        return jobs

    def _in_transaction(self, orders, commit=True):
        """The jobs go with a row of the submitter's own, and must exist exactly if that does."""
        tx = self._connection = self._connection or psycopg.connect(
            self._url, connect_timeout=10, target_session_attrs="read-write"
        )
        mark = "insert into bundles values (%s) on conflict do nothing"
        was_committed = not tx.execute(mark, [orders[0].n]).rowcount
        jobs = self._at_once(list(filter(_goes_with_others, orders)), tx)
        for order in orders:
            if order.task == "message":
                options = {"key": order.key, "event_id": str(order.n), "tx": tx}
                jobs.append(app.ledger.publish("order.placed", {"n": order.n}, **options))
                order.job_id = jobs[-1].id
            elif order.on_busy == "reject" and not (was_committed and order.fate == "refused"):
                try:
                    jobs += self._at_once([order], tx)
                    order.fate = "accepted"
                except Busy:
                    order.fate, order.job_id = "refused", None
        if strays := [job for job in jobs if job.duplicate != was_committed]:
            self._incidents.append(f"{strays} did not share the fate of their transaction")
        tx.commit() if commit else tx.rollback()

    def cancel(self, order):
        if order.fate == "accepted":
            replays = self.replays
            answer = self._persist(app.ledger.job(order.job_id).cancel)
            is_unsure = answer == "already_settled" and self.replays > replays
            order.cancel = "unknown" if is_unsure else answer

    def _disconnect(self):
        if self._connection:
            self._connection.close()
            self._connection = None


def _goes_with_others(order):
    return order.task != "message" and order.on_busy != "reject"


def _will_be_done(order):
    is_plain = order.task in ("in_thread", "in_coroutine") and not order.key and not order.wake
    return is_plain and order.job_id is not None


def _request(order):
    options = {name: getattr(order, name) for name in _OPTIONS}
    task = getattr(app, order.task).using(event_id=str(order.n), **options)
    if order.task == "in_bulk":
        return task.request(app.Line(order.n, order.seconds))
    return task.request(order.n, order.seconds)
