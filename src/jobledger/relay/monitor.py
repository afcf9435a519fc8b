"""Watches a relay's runs: their timeouts, their right to go on, and their connections."""

from jobledger.core.outcomes import StopCause
from jobledger.db.operation import Operation
from jobledger.engine.leases.incarnations import list_live_runs, reconcile
from jobledger.engine.leases.recovery import end_stray_backends
from jobledger.engine.settle.writing import WriteResult, change_runs
from jobledger.relay.claimer import Claimer
from jobledger.relay.dispatcher import Dispatcher
from jobledger.relay.failures import report_overdue
from jobledger.relay.lease import Lease
from jobledger.relay.settler import TIME_OUT, Settler

CHECK_EVERY = 0.05


class Monitor:
    def __init__(
        self, lease: Lease, dispatcher: Dispatcher, claimer: Claimer, settler: Settler
    ) -> None:
        self._lease, self._dispatcher, self._claimer, self._settler = (
            lease,
            dispatcher,
            claimer,
            settler,
        )
        # The contexts of replaced incarnations that still have runs, and last the present one.
        self.contexts = [lease.context]

    async def check_runs(self) -> float | None:
        dispatcher, contexts = self._dispatcher, self.contexts
        for execution in dispatcher.take_overdue():
            if execution.stop in (None, StopCause.SHUTDOWN) and not execution.closed:
                execution.ask_to_stop(StopCause.TIMEOUT)
                if len(execution.claims) == 1:  # Several are split, and none is to blame yet.
                    self._settler.change_running(execution, TIME_OUT)
                report_overdue(execution)
        if (context := self._lease.context) is not contexts[-1]:
            contexts.append(context)
            dispatcher.stop_all(lambda each: each.context is not context)
        elif not self._lease.is_valid:
            # The lease may have expired, so another relay could start jobs on these runs' keys. A
            # job that is held after a crash keeps its key, so its run can go on.
            dispatcher.stop_all(
                lambda each: each.has_key and not each.spec.rules.policy.hold_on_crash
            )
        dispatcher.hand_back(only_if_stuck=True)
        if contexts[1:] and all(
            e.context is not contexts[0] for e in dispatcher.executions.values()
        ):
            await contexts.pop(0).close()
        return CHECK_EVERY if dispatcher.executions or contexts[1:] else None

    def check_connections(self) -> Operation[None]:
        for context in self.contexts.copy():
            yield from context.cut_stuck_connections()
        yield from end_stray_backends()

    def reconcile_runs(self) -> Operation[WriteResult]:
        """The database's runs and ours can differ, as after a failover that lost some commits."""
        context = self._lease.context
        # Taken before the read, so that a run that ends meanwhile is not taken for a lost one.
        held = {
            n: each for n, each in self._dispatcher.executions.items() if each.context is context
        }
        stored = yield from list_live_runs(context.incarnation, self._claimer.dispatched_below)
        for sequence in held.keys() - {run.sequence for run in stored}:
            if not held[sequence].ends:
                held[sequence].ask_to_stop(StopCause.SHUTDOWN)
        changes = reconcile(context.incarnation, stored, held, is_relay=True)
        return (yield from change_runs(changes)) if changes else WriteResult()
