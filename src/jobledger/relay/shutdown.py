"""What becomes of a relay's runs when it stops: finished, stopped, or handed back."""

import asyncio
import logging
from collections.abc import Callable

from jobledger.clock import monotonic
from jobledger.plurals import count_of
from jobledger.relay import forks
from jobledger.relay.claimer import Claimer
from jobledger.relay.dispatcher import Dispatcher
from jobledger.relay.failures import STOPPED
from jobledger.relay.lifespans import Lifespans
from jobledger.relay.settler import Settler
from jobledger.relay.workers.processes import leave_timeout

log = logging.getLogger("jobledger.relay")

# After the grace: how long runs get to stop, and how long their ends get to be written.
STOP_WAIT, WRITE_WAIT = 1.0, 5.0
# The time that a process is given to exit before a job that it could not stop runs again.
EXIT_WAIT = 2.0


async def until(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    deadline = monotonic() + seconds
    while not (met := condition()) and monotonic() < deadline:
        await asyncio.sleep(0.01)
    return met


async def finish_runs(
    claimer: Claimer,
    dispatcher: Dispatcher,
    settler: Settler,
    lifespans: Lifespans,
    grace: float,
    hurry: asyncio.Event,
    exiting: bool,
) -> None:
    """`exiting` promises that the process ends next, and with it any run that will not stop."""
    executions = dispatcher.executions.values()

    def workers_are_idle() -> bool:
        # A claim that was under way may bring jobs at any point, even to a closed pool.
        dispatcher.hand_back()
        return not dispatcher.unfinished

    claimer.claiming, dispatcher.is_leaving = False, True
    if not workers_are_idle():
        log.info("finishing %s, for up to %g s", count_of(dispatcher.unfinished, "run"), grace)
    await until(lambda: workers_are_idle() or hurry.is_set(), grace)
    dispatcher.stop_all()
    await until(workers_are_idle, STOP_WAIT)
    dispatcher.close()
    await until(workers_are_idle, STOP_WAIT / 2)

    exclusive, all_stopped = set(), workers_are_idle()
    for execution in dict.fromkeys(executions):
        if execution.started and not execution.closed and not execution.ends:
            log.warning("%s did not stop", str(execution))
            if execution.is_exclusive:
                exclusive.add(execution)
            else:
                settler.change_running(execution, STOPPED)

    def is_written() -> bool:
        dispatcher.hand_back()
        return (
            all(each in exclusive and not each.closed for each in executions)
            and not claimer.unanswered
        )

    await until(is_written, WRITE_WAIT)
    # Child processes began to leave their own lifespans when the dispatcher closed.
    children = asyncio.create_task(
        until(lambda: not dispatcher.has_children, leave_timeout(len(lifespans.declared)))
    )
    await lifespans.leave()
    await children

    # Hand back runs with a key or a limit last, just before the process exits and so ends them.
    if is_written() and exiting:
        for execution in dict.fromkeys(executions):
            settler.change_running(execution, STOPPED._replace(min_wait=EXIT_WAIT))
        await until(lambda: not executions, STOP_WAIT)
    if exiting and not all_stopped:
        forks.kill_multiprocessing_children()
