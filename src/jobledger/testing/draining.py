"""Runs jobs one at a time in the test's own process, with the same SQL as a relay."""

import asyncio
import os
import socket
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, cast

from jobledger.checks import check_count
from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome
from jobledger.db.greenlets import in_greenlet, wait_on_loop
from jobledger.db.operation import Operation, Query, call
from jobledger.delivery import Message
from jobledger.engine.claim.claims import MAX_CLAIM_BYTES, assign_queues, claim_jobs, survey_outbox
from jobledger.engine.claim.lanes import Lane, Lanes, join_ungrouped
from jobledger.engine.leases.incarnations import Description, close_incarnation, open_incarnation
from jobledger.engine.record.records import write_records
from jobledger.engine.settle.writing import change_runs
from jobledger.engine.submit.context import copy_without_carried
from jobledger.errors import InvalidRequest, LedgerError
from jobledger.features.messages.subscriptions import DELIVER
from jobledger.ledger import Ledger
from jobledger.registry import TaskSpec
from jobledger.relay.execution import Execution, new_execution
from jobledger.relay.failures import STOPPED
from jobledger.relay.gatherer import call_size, parts_of, sort_into_calls
from jobledger.relay.handler import aexecute, execute
from jobledger.relay.lifespans import Lifespans, has_async_lifespan, lifespans_of
from jobledger.relay.run_context import RunContext
from jobledger.relay.workers.handler_loop import HandlerLoop
from jobledger.task import TaskRef
from jobledger.testing.ledgers import use_transaction

# Nothing renews the lease, so it must outlast a session in a debugger.
_LEASE = 3600.0

_FIND_FAILED_CHILD = """
select 1 from {schema}.awaited_jobs a join {schema}.jobs child on child.id = a.awaited_id
where a.awaited_id = %s and a.wait is not null and child.state = 'failed'"""

Runner = asyncio.Runner | HandlerLoop
Tasks = Iterable[TaskRef[..., Any] | str] | None
Send = bool | Iterable[str]


class Ran(NamedTuple):
    """One run that `drain` made, with the handler's `result` or the `error` that it raised.

    `outcome` is "done", "failed" (it raised an error), "fatal" (it raised Fail), "snoozed" (it
    raised Retry), "suspended" (it is at a wait) or "stopped".
    """

    job_id: int
    task: str
    attempt: int
    outcome: Outcome
    result: Any
    error: BaseException | None


def drain(
    ledger: Ledger,
    *,
    tx: Any = None,
    tasks: Tasks = None,
    raise_errors: bool = True,
    max_runs: int = 1000,
    send: Send = False,
) -> list[Ran]:
    """Run jobs one at a time, in this process, until none is due. Return a `Ran` for each run.

        charge.submit(42)
        [ran] = drain(ledger)

    - `tx`: do it all in this transaction, so that a rollback undoes everything.
    - `tasks`: run only these tasks, or task names.
    - `raise_errors`: raise a handler's error, after recording it as a relay would. An error that
      fails a workflow's child goes to its parent instead.
    - `max_runs`: raise LedgerError if jobs are still due after this many runs.
    - `send`: True, or names of subscriptions, to send messages to their destinations. By default
      they are only recorded, for `delivered`.

    Timeouts and `isolation` do not apply. Delayed jobs and schedules need `advance`.
    """
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InvalidRequest("drain() blocks, and an event loop is running; await adrain()")
    with ExitStack() as undo:
        runner: Runner
        if has_async_lifespan(ledger._registry):
            # Its background tasks go on beside `def` handlers, as in a relay.
            runner = HandlerLoop()
            undo.callback(runner.stop)
        else:
            runner = undo.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop))
        return _Drain(ledger, tasks, send, runner).work(tx, raise_errors, max_runs)


async def adrain(
    ledger: Ledger,
    *,
    tx: Any = None,
    tasks: Tasks = None,
    raise_errors: bool = True,
    max_runs: int = 1000,
    send: Send = False,
) -> list[Ran]:
    """Run jobs until none is due. The async twin of `drain`, for tests on an event loop."""
    return await in_greenlet(_Drain(ledger, tasks, send, None).work, tx, raise_errors, max_runs)


def _without_sending(tasks: Mapping[str, TaskSpec], send: Send) -> dict[str, TaskSpec]:
    """A stand-in for each subscription that must not reach its destination."""
    sending = {name.removeprefix(DELIVER): spec for name, spec in tasks.items() if spec.sends}
    if isinstance(send, bool):
        send = sending if send else ()
    real = {send} if isinstance(send, str) else set(send)
    if unknown := real - sending.keys():
        raise InvalidRequest(
            f"send names {min(unknown)!r}, which is no subscription to a destination; those are "
            f"{sorted(sending)}"
        )
    return {
        spec.name: replace(spec, function=_acknowledge, close=None)
        for name, spec in sending.items()
        if name not in real
    }


def _goes_to_parent(ran: Ran) -> Operation[bool]:
    """Whether the run failed a child job, whose parent will get the error from its wait."""
    return bool((yield Query(_FIND_FAILED_CHILD, (ran.job_id,))))


def _raise_error_of(ran: Ran, error: BaseException) -> NoReturn:
    error.add_note(f"in job {ran.job_id} ({ran.task}), attempt {ran.attempt}")
    raise error


async def _acknowledge(message: Message) -> None:
    pass


class _Drain:
    """Blocking code. With no `runner` it is in a greenlet, and waits on the test's loop."""

    def __init__(self, ledger: Ledger, tasks: Tasks, send: Send, runner: Runner | None) -> None:
        self._ledger, self._store, self._runner = ledger, ledger._store, runner
        known = ledger._registry.tasks
        given = [tasks] if isinstance(tasks, str | TaskRef) else known if tasks is None else tasks
        names = [task if isinstance(task, str) else task.name for task in given]
        if unknown := set(names) - known.keys():
            raise InvalidRequest(f"there is no task {min(unknown)!r}; there are {', '.join(known)}")
        specs = {**known, **_without_sending(known, send)}
        self._tasks = {name: specs[name] for name in names}
        # Periodic work is left out, so that no test depends on when it runs.
        self._work = [
            work
            for work in self._store.background_work(True)
            if work.every is None and not work.by_the_clock
        ]
        self._incarnation, self._sequence = str(uuid.uuid4()), 1

    def work(self, tx: Any, raise_errors: bool, max_runs: int) -> list[Ran]:
        check_count("max_runs", max_runs)
        database, runs = self._store.database, list[Ran]()
        with ExitStack() as undo:
            test = undo.enter_context(use_transaction(self._ledger, tx, self._runner is None))
            self._context = RunContext(self._store, self._incarnation, 2, test)
            self._context.is_drain = True
            if test is not None:
                undo.enter_context(test.forbid_commits())
            needs_greenlet = test is not None and test.connection.dialect.is_async
            off_loop = in_greenlet if needs_greenlet else asyncio.to_thread
            lifespans = Lifespans(lifespans_of(self._store.registry), asyncio.get_running_loop)
            if lifespans.declared:
                self._wait(lifespans.enter())
                undo.callback(self._leave, lifespans)
            database.run(self._open())
            undo.callback(self._close)
            while len(runs) < max_runs and (
                calls := database.run(self._claim(max_runs - len(runs)))
            ):
                for ran in self._run_calls(calls, off_loop):
                    if ran.error and raise_errors and not database.run(_goes_to_parent(ran)):
                        _raise_error_of(ran, ran.error)
                    runs.append(ran)
            if len(runs) == max_runs and database.run(self._find_lanes()):
                raise LedgerError(
                    f"jobs are still due after {max_runs} runs, the last of {runs[-1].task}; if "
                    "they do not make each other for ever, raise max_runs"
                )
        return runs

    def _run_calls(
        self, calls: list[Execution], off_loop: Callable[..., Awaitable[Any]]
    ) -> list[Ran]:
        """Runs every job of one claim, so that raising an error afterwards leaves none claimed."""
        runs, run = list[Ran](), self._store.database.run
        while calls:
            error = self._execute(execution := calls.pop(0), off_loop)
            # Ctrl-C and pytest's own exits are raised whatever `raise_errors` says.
            is_exit = error is not None and not isinstance(error, Exception)
            if execution.must_split and not is_exit:
                calls[:0] = parts_of(execution)
                continue
            runs += run(self._settle(execution, error))
            if is_exit and (runs[-1].error or execution.must_split):
                for waiting in calls:
                    waiting.end_all(STOPPED)
                    run(self._settle(waiting, None))
                _raise_error_of(runs[-1], error)
        return runs

    def _leave(self, lifespans: Lifespans) -> None:
        errors = self._wait(lifespans.leave())
        if lifespans.broken.done():
            raise lifespans.broken.result()
        if errors:
            raise errors[0]

    def _wait(self, work: Awaitable[Any]) -> Any:
        context = copy_without_carried()
        if self._runner is None:
            return wait_on_loop(context.run(asyncio.ensure_future, work))
        return self._runner.run(cast(Any, work), context=context)

    def _execute(self, execution: Execution, off_loop: Callable[..., Awaitable[Any]]) -> Any:
        if execution.spec.is_async:
            return self._wait(aexecute(execution))
        if self._runner is None:
            return self._wait(off_loop(execute, execution))
        return copy_without_carried().run(execute, execution)

    def _open(self) -> Operation[None]:
        yield from self._store.declare(self._store.registry.tasks.values(), self._work)
        me = Description("relay", socket.gethostname(), os.getpid(), _LEASE, self._tasks.values())
        yield from open_incarnation(self._incarnation, me)

    def _close(self) -> None:
        for close in [self._context.close, *(spec.close for spec in self._tasks.values())]:
            if close is not None:
                self._wait(close())
        self._store.database.run(close_incarnation(self._incarnation))

    def _find_lanes(self) -> Operation[list[Lane]]:
        """Do all the background work that is due, then list the lanes by their next job."""
        lanes = Lanes({name: spec.rules for name, spec in self._tasks.items()}, None)
        progress, quiet_rounds = True, 0
        while progress:
            survey = yield from survey_outbox(self._incarnation)
            due = [work for work in self._work if survey.due_work.keys() & work.when_due]
            progress = bool((yield from assign_queues(survey, self._tasks)))
            for work in due:
                if (written := (yield from work.run())) and written.count:
                    progress = True
            quiet_rounds = 0 if progress else quiet_rounds + 1
            # One kind of work may make another due without reporting progress, so survey again. The
            # rounds are limited, because work that an open transaction blocks stays due.
            if due and 0 < quiet_rounds <= len(self._work):
                if any(work.name == "waits" for work in due):
                    yield call("_await_review")  # A server of the test's may be at it too.
                progress = (yield from survey_outbox(self._incarnation))[:3] != survey[:3]
        lanes.reset(survey)
        in_order = sorted(lanes.open.values(), key=lambda lane: lane.cursor)
        # The groups' line may turn out to be empty, so try the lanes without groups after it.
        joined = sorted(join_ungrouped(in_order), key=lambda lane: lane.cursor)
        return joined + [lane.ungrouped for lane in joined if lane.ungrouped]

    def _claim(self, most: int) -> Operation[list[Execution]]:
        """Claims the next job or, for a bulk task, enough for one call. It never waits for more."""
        for lane in (yield from self._find_lanes()):
            spec = self._tasks[lane.task]
            lane.quota = lane.call_size = min(most, call_size(spec, lane.needs))
            asked = [lane.as_parameter(0)]
            if claims := (
                yield from claim_jobs(self._incarnation, self._sequence, asked, MAX_CLAIM_BYTES)
            ):
                self._sequence = claims[-1].sequence + 1
                calls = sort_into_calls(claims).values()
                return [new_execution(self._context, spec, alike) for alike in calls]
        return []

    def _settle(self, execution: Execution, error: BaseException | None) -> Operation[list[Ran]]:
        ends, task = list(zip(execution.claims, execution.ends, strict=True)), execution.spec.name
        if execution.open_wait and execution.opened:
            # Write the wait again: in a test's transaction, `Suspended` may have rolled it back
            # with a savepoint.
            yield from write_records([execution.open_wait], wait_for_locks=False)
        is_written = execution.committed
        while not is_written:
            changes = {execution.run_ref(claim): end for claim, end in ends}
            is_written = not (yield from change_runs(changes)).missed
        execution.follow_ups = None
        errors = {alone.claims[0].job_id: its_error for alone, its_error in execution.failed_alone}
        return [
            Ran(
                *(claim.job_id, task, claim.attempt, cast(Ended, end.given).outcome),
                result=self._store.registry.decode_result(task, end.result),
                error=errors.get(claim.job_id, error) if end.error else None,
            )
            for claim, end in ends
        ]
