"""Pruning, by an operator or by the relays. The relays also add up the counts of settled jobs."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from time import sleep

from jobledger.admin.filters import SETTLED
from jobledger.admin.queries import Queries
from jobledger.checks import Duration, check_audit, check_seconds, check_word
from jobledger.clock import monotonic
from jobledger.db.operation import Operation, Query, Rows, call, run_call
from jobledger.engine.store import BackgroundWork, Store
from jobledger.errors import InvalidRequest
from jobledger.tuning import tuning


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    yield BackgroundWork("statistics", sum_counts, every=tuning.retention_every)
    yield BackgroundWork("retention", apply_retention, every=tuning.retention_every / 2)


def sum_counts() -> Operation[None]:
    while (yield from run_call("_sum_counts", 20_000)):
        pass


def apply_retention() -> Operation[None]:
    # Work for half of each period, so that pruning keeps up but leaves time for jobs.
    deadline = monotonic() + tuning.retention_every / 2
    while (yield from run_call("_apply_retention", tuning.prune_chunk)) and monotonic() < deadline:
        pass


class Retention(Queries):
    def retention(self) -> dict[str, timedelta | None]:
        """Return how long "done", "failed" and "cancelled" jobs and "event_ids" are kept.

        None means for ever.
        """
        query = Query("select subject, date_part('epoch', keep) from {schema}.retention")
        return {
            subject: None if seconds is None else timedelta(seconds=seconds)
            for subject, seconds in self._execute(query)
        }

    def set_retention(
        self, subject: str, keep: Duration | None, *, why: str | None = None, who: str | None = None
    ) -> None:
        """Have relays prune "done", "failed" or "cancelled" jobs, or "event_ids", after `keep`.

        None restores the default: jobs are kept for ever, and event IDs for 30 days after their
        job.

            admin.set_retention("done", timedelta(days=7))
        """
        check_word("the subject", subject, *SETTLED, "event_ids")
        seconds = None if keep is None else check_seconds("keep", keep)
        sql = "select {schema}.set_retention(%s, justify_hours(make_interval(secs => %s)), %s, %s)"
        self._execute(Query(sql, (subject, seconds, *check_audit(why, who))))

    def prune(
        self,
        older_than: Duration,
        *,
        states: Iterable[str] = ("done",),
        dry_run: bool = False,
        why: str | None = None,
        who: str | None = None,
    ) -> int:
        """Delete the jobs that settled in these states at least this long ago. Returns how many.

        A job that is still needed, as by an open batch, stays. `dry_run` only counts.
        """
        states = [check_word("a state to prune", state, *SETTLED) for state in states]
        if not states:
            raise InvalidRequest("name at least one state to prune")
        params = states, check_seconds("the age", older_than), dry_run, *check_audit(why, who)
        begin = Query("select {schema}._begin_prune(%s, %s, %s, %s, %s)::text", params)
        ((cutoffs,),) = self._execute(begin)
        total, may_be_more = 0, True
        while may_be_more:
            pruned, needed = self._prune_once(cutoffs, dry_run)
            total += pruned
            # A job that was kept may have been needed only by jobs that went after it.
            may_be_more = pruned > 0 and needed > 0 and not dry_run
        for cleanup in call("_prune_other", cutoffs, tuning.prune_chunk), call("_expire_event_ids"):
            while not dry_run and self._execute_then_pause(cleanup)[0][0]:
                pass
        return total

    def _prune_once(self, cutoffs: str, dry_run: bool) -> tuple[int, int]:
        """One pass. Counts the jobs that it pruned, and the old ones that others still needed."""
        all_pruned, all_needed, after = 0, 0, 0
        while after is not None:
            chunk = call("_prune_jobs", cutoffs, tuning.prune_chunk, dry_run, after)
            ((after, pruned, _, needed),) = self._execute_then_pause(chunk)
            all_pruned, all_needed = all_pruned + pruned, all_needed + needed
        return all_pruned, all_needed

    def _execute_then_pause(self, query: Query) -> Rows:
        """Pause for twice as long as it took, to leave most of the database's time to relays."""
        began = monotonic()
        rows = self._execute(query)
        sleep(2 * (monotonic() - began))
        return rows
