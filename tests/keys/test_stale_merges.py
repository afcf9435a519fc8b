from jobledger.core.step import Command
from jobledger.store.deciding import decide


def test_no_job_merges_into_one_that_was_cancelled_and_reopened_meanwhile(ledger):
    @ledger.task
    def work(n: int) -> int:
        return n

    earlier = work.using(key="k").submit(1)
    newer = work.using(key="k", on_busy="coalesce").submit(2)
    # A relay has read the contest by now, and writes its decision only after these.
    assert (newer.cancel(), newer.retry()) == ("cancelled", "retried")
    late = decide([earlier.id], lambda _: (Command.MERGE, str(newer.id)))
    assert ledger._database.run(late).missed == [earlier.id]

    ledger.relay().run(until_idle=True)
    assert (earlier.result(0), newer.result(0)) == (1, 2)
