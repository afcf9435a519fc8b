"""Each count opens exactly its jobs, and a search finds every kind of match."""

from contextlib import suppress

import pytest

from jobledger import AccessDenied, Fail, InvalidRequest, current_run
from jobledger.admin.filters import SETTLED, STAGES


def pages(admin, limit, **filters):
    found = [admin.job_page(limit=limit, **filters)]
    while found[-1].next:
        found.append(admin.job_page(found[-1].next, limit, **filters))
    return found


def test_each_count_opens_its_jobs_with_no_empty_page(
    ledger, sql, echo, broken, drain, maintain, stranger, claim, tune
):
    @ledger.task(backoff=600)
    async def flaky():
        raise OSError

    admin, quiet = ledger.admin, {"queue": "quiet"}
    ledger.batch("b").add([echo.using(**quiet).request(str(n)) for n in range(4)])
    ledger.batch("b").add([broken.request(), flaky.request()])
    for task in (echo, broken, flaky, echo.using(delay=600), broken.using(key="k")):
        ledger.submit_many([task.using(**quiet).request()] * 3)
    sql("select setval('_job_id_seq', 5000)")
    ledger.submit_many([echo.request()] * 300)
    drain()
    maintain()
    # Some are in the sums, and some only in the recent counts.
    admin.cancel(admin.job_ids(state="scheduled")[:1])
    admin.retry(admin.job_ids(task="broken", queue="quiet")[:1])
    ledger.ref("slow").submit()
    claim(stranger("slow"), "slow")
    sql("select count(submit('bulk')) from generate_series(1, 10500)")
    tune(search_page_seconds=0)

    counts = [
        (getattr(queue, state), {"queue": queue.name, "state": state})
        for queue in admin.queues()
        for state in ("pending", *STAGES, *SETTLED)
    ]
    for task in admin.tasks():
        where = {"task": task.name, "queue": task.queue}
        counts += [
            (getattr(task, s), where | {"state": s}) for s in ("running", "retrying", "failed")
        ]
    for cause in admin.errors():
        where = {"fingerprint": cause.fingerprint}
        counts += [(getattr(cause, s), where | {"state": s}) for s in ("retrying", "failed")]
    (batch,) = admin.batches()
    counts += [
        (getattr(batch, s), {"batch_id": batch.id, "state": s}) for s in ("pending", *SETTLED)
    ]
    assert {where["state"] for count, where in counts if count} >= {*STAGES, *SETTLED} - {"held"}
    for count, filters in counts:
        found = pages(admin, 2 if count < 10 else 5000, **filters)
        assert sum(len(page.jobs) for page in found) == count == admin.count(**filters), filters
        assert all(page.jobs for page in found) or not count, filters


def test_counts_say_what_they_count(ledger, drain, maintain, stranger, claim):
    @ledger.task
    async def second_time():
        if current_run().generation == 1:
            raise Fail

    admin, job = ledger.admin, second_time.submit()
    drain()
    job.retry()
    relay = stranger("second_time")
    claim(relay, "second_time")
    admin.declare_dead(str(relay))
    drain()
    for _ in range(2):
        (queue,) = admin.queues()
        assert (queue.done, queue.failed) == (1, 0)
        assert [(t.state, t.jobs, t.kept) for t in admin.totals()] == [
            ("done", 1, 1),
            ("failed", 1, 0),
        ]
        maintain()
    (summary,) = admin.jobs()
    assert summary.runs == admin.job(job.id).counts["runs"] == 3 < summary.generation
    admin.prune(0)
    assert admin.queues()[0].done == admin.count(state="done") == 0


def test_search_by_an_argument_or_the_context(ledger):
    ref, admin = ledger.ref("t"), ledger.admin
    plain = ref.submit(customer=7).id
    text = ref.submit(customer="7", note='a "b" \\ é\n').id
    nested = ref.submit(order={"customer": 7, "paid": True}, tags=["x", "y"]).id
    carried = ref.using(context={"customer": 7, "app.zone": False}, group="g").submit().id
    ref.submit(customer=77, other=7)
    for filters, expected in [
        ({"args": {"customer": 7}}, [plain, text, nested]),
        ({"args": {"customer": "7"}}, [plain, text, nested]),
        ({"context": {"customer": 7}}, [carried]),
        ({"has": {"customer": 7}}, [plain, text, nested, carried]),
        ({"args": {"order.customer": 7, "paid": "true", "tags": "y"}}, [nested]),
        ({"args": {"note": 'a "b" \\ é\n'}}, [text]),
        ({"has": {"app.zone": False}}, [carried]),
        ({"args": {'") || (1 == 1': "NaN"}}, []),
        ({"group": "g"}, [carried]),
        ({"group": "g", "state": "ready"}, [carried]),
    ]:
        assert admin.job_ids(**filters) == expected, filters
    with admin.acting_as("ann", payloads=False), pytest.raises(AccessDenied, match="repair"):
        admin.jobs(args={"customer": 7})
    admin.cancel(args={"customer": 7})
    assert admin.audit()[0].subject == "args=customer state=pending"


def test_a_long_search_shows_its_progress_and_can_be_stopped(ledger, sql, tune):
    first = ledger.ref("t").submit(customer=7)
    sql("select count(submit('t')) from generate_series(1, 99)")
    tune(search_rows=10, search_page_seconds=0)
    found = pages(ledger.admin, 5, args={"customer": 7})
    assert [job.id for page in found for job in page.jobs] == [first.id]
    shares = [page.searched for page in found]
    assert shares == sorted(shares) and len(set(shares)) > 5 and shares[0] < 0.2 < shares[-1] == 1

    def stop(share):
        if share > 0.5:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        ledger.admin.cancel(args={"customer": 7}, on_search=stop)
    assert first.snapshot().state == "pending"


def test_find_gives_every_kind_of_match(ledger):
    job = ledger.ref("1").using(key="1", event_id="1", queue="1").submit()
    ledger.batch("1").add([ledger.ref("Pending_Only").request()])
    assert {match.filter for match in ledger.admin.find("1")} == {
        *("id", "key", "event_id", "task", "queue", "batch_id")
    }
    assert ledger.admin.find(f"#{job.id}") == [("id", job.id)]
    assert ledger.admin.find("pending_only") == [("task", "Pending_Only")]
    assert ledger.admin.find("customer = 7") == [("has", {"customer": "7"})]
    assert ledger.admin.find("nothing") == []


def test_other_spellings_are_understood_and_typos_are_named(ledger):
    admin = ledger.admin
    jobs = [ledger.ref(name).using(delay=600).submit().id for name in ("charge", "refund")]
    assert admin.job_ids(state="SCHEDULED", task=["charge", "refund"], waiting_on="Not_Due") == jobs
    assert admin.job_ids(state="canceled") == admin.job_ids(task=[]) == []
    admin.check_names(task="charge", queue="default")
    for call, filters, hint in [
        (admin.check_names, {"task": ["refund", "chrage"]}, "'charge'"),
        (admin.check_names, {"queue": "Default"}, "'default'"),
        (admin.jobs, {"state": "faild"}, "'failed'"),
        (admin.jobs, {"waiting_on": "bakoff"}, "'backoff'"),
    ]:
        with pytest.raises(InvalidRequest, match=f"did you mean {hint}"):
            call(**filters)


def test_a_job_s_children_and_long_lists_are_paged(ledger, echo, drain, monkeypatch):
    @ledger.task
    def parent():
        for n in range(7):
            current_run().step(f"step {n}", int, n)
        echo.submit("a"), echo.submit("b")

    job, admin = parent.submit(), ledger.admin
    drain()
    monkeypatch.setattr("jobledger.admin.details.DETAIL_ROWS", 3)
    detail = admin.job(job.id)
    assert [step.result for step in detail.steps] == [4, 5, 6]
    assert detail.counts == {"runs": 1, "steps": 7, "diagnostics": 0, "audit": 0}
    assert [step.result for step in admin.steps(job.id, skip=3)] == [3, 2, 1, 0]
    assert [(child.task, child.parent_id) for child in detail.children] == [("echo", job.id)] * 2


def test_faults_are_paged_and_filtered(ledger, broken, drain):
    ledger.submit_many([broken.using(key=str(n)).request() for n in range(5)])
    drain()
    ledger.ref("unserved").submit()
    admin = ledger.admin
    assert [fault for skip in (0, 2, 4) for fault in admin.faults(2, skip)] == admin.faults()
    assert len(admin.faults(kind="held_key")) == len(admin.faults()) - 1 == 5
