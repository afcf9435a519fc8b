"""Waits, signals and trees, from `ledger.admin` and the command line."""

import json
from contextlib import closing
from datetime import timedelta

import pytest

from jobledger import InvalidRequest, JobNotFound, Ledger, current_run
from jobledger.admin import workflows
from jobledger.testing import drain
from tests.commands import invoke


def shape(tree):
    """The job's ID or, if it has branches, that with each branch's shapes and `next`."""
    branches = {each.relation: ([*map(shape, each.trees)], each.next) for each in tree.branches}
    return (tree.job.id, branches) if branches else tree.job.id


@pytest.fixture
def fan(ledger):
    @ledger.task
    def fan(widths: list[int]):
        if widths:
            current_run().gather("out", [fan.request(widths[1:])] * widths[0])

    return fan


@pytest.fixture
def order(ledger, echo):
    @ledger.task
    def order():
        run = current_run()
        run.call("charge", echo.request())
        return run.receive("approval", timeout=timedelta(days=3))

    return order


def test_what_a_job_waits_for_and_was_sent(ledger, order, role):
    job = order.submit()
    job.send("note", "secret", event_id="e")
    drain(ledger)
    approval, charge = ledger.admin.waits(job.id)
    assert (approval.signal, approval.ended_at) == ("approval", None)
    assert approval.until - approval.opened_at == timedelta(days=3)
    assert (charge.kind, charge.jobs, ledger.admin.waits(job.id, 1)) == ("children", 1, [charge])
    (note,) = ledger.admin.signals(job.id)
    assert (note.signal, note.value, note.event_id, note.read_by) == ("note", "secret", "e", None)
    with closing(Ledger(role("read"), ledger.schema)) as reader:
        assert reader.admin.signals(job.id) == [note._replace(value=None)]
        assert reader.admin.tree(job.id) == ledger.admin.tree(job.id)


def test_a_tree_has_each_relation_and_is_paged(ledger, fan):
    first = fan.submit([])
    second = fan.using(depends_on=[first]).submit([])
    job = fan.using(depends_on=[second]).submit([3, 1])
    last = fan.using(depends_on=[job], delay=600).submit([])
    drain(ledger)
    a, b, c = ledger.admin.job_ids(parent_id=job.id)
    below = {n: (n, {"children": ([*ledger.admin.job_ids(parent_id=n)], None)}) for n in (a, b, c)}
    tree = ledger.admin.tree(job.id, limit=2)
    assert shape(tree)[1] == {
        "prerequisites": ([(second.id, {"prerequisites": ([first.id], None)})], None),
        "children": ([below[a], below[b]], b),
        "dependants": ([last.id], None),
    }
    assert shape(ledger.admin.tree(job.id, "children", b))[1] == {"children": ([below[c]], None)}
    child, now = tree.branches[1].trees[0].job, ledger.admin.now()
    assert child.wait == "out" and child.accepted_at < child.started_at < child.settled_at
    assert tree.period(now) == (first.snapshot().accepted_at, now)

    with pytest.raises(JobNotFound):
        ledger.admin.tree(999)
    for wrong in {"relation": "uncles"}, {"after": 1}, {"limit": 1001}:
        with pytest.raises(InvalidRequest, match=next(iter(wrong))):
            ledger.admin.tree(job.id, **wrong)


def test_every_job_of_a_cut_tree_can_be_reached_once(ledger, fan, monkeypatch):
    for name, value in {"BRANCH_JOBS": 2, "DEEPER_JOBS": 5, "DEEPER_LEVELS": 2}.items():
        monkeypatch.setattr(workflows, name, value)
    wide, deep = fan.submit([3, 3]), fan.submit([1] * 5)
    drain(ledger)

    def below(tree):
        for relation, trees, rest in tree.branches:
            for each in trees:
                yield from (each.job.id, *below(each))
            if rest is not None:
                yield from below(ledger.admin.tree(tree.job.id, relation, rest))

    trees = [ledger.admin.tree(job.id) for job in (wide, deep)]
    assert [repr(tree).count("TreeRow") for tree in trees] == [1 + 3 + 5, 1 + 1 + 2]
    assert sorted(n for tree in trees for n in below(tree)) == [*ledger.admin.job_ids()][2:]


def test_a_cycle_ends(ledger, echo):
    @ledger.task
    def parent():
        current_run().call("child", echo.using(depends_on=[current_run().job_id]).request())

    job = parent.submit()
    drain(ledger)
    child = ([job.id + 1], None)
    assert shape(ledger.admin.tree(job.id))[1] == {"children": child, "dependants": child}


def test_a_tree_reads_few_rows_of_many(ledger, echo, sql):
    job = echo.submit()
    many = echo.using(depends_on=[job]).request()
    ledger.submit_many([many] * 2000)
    sql("update _job set parent_id = %s where id <> %s", job.id, job.id)
    sql("analyze _job, _awaited_job; begin")
    relations = list(workflows.RELATIONS)
    found = sql("select * from _list_relatives(%s, %s, 1000, 5)", [job.id] * 3, relations)
    assert [len(row.relatives) for row in found] == [0, 5, 5]
    counted = """select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class
        where relnamespace = current_schema()::regnamespace"""
    before = sql(counted)[0].sum
    sql("select * from _list_relatives(%s, %s, 1000, 5)", [job.id] * 3, relations)
    assert sql(counted)[0].sum - before < 30
    sql("rollback")


def test_the_commands(ledger, order, echo, cli, postgres_url):
    job = order.submit()
    dependants = ledger.submit_many([echo.using(depends_on=[job]).request()] * 21)
    drain(ledger)
    assert cli("send", job.id, "\x1b[2J", '"\\u001b[2J"') == f"Job {job.id}: sent.\n"
    shown = cli("show", job.id)
    assert f"signal approval until {ledger.admin.waits(job.id)[0].until:%F %T}" in shown
    assert "echo (charge): done" in shown and "Signals" in shown and "\x1b[2J" not in shown
    rest = cli(*shown.partition("more: jobledger ")[2].splitlines()[0].split())
    assert rest.count("depends on") == 1 and f"{dependants[-1].id} echo" in rest
    assert cli("show", job.id, "--json")["tree"] == cli("tree", job.id, "--json")

    assert "not JSON" in cli("send", job.id, "approval", "yes", code=2)
    assert "NaN" in cli("send", job.id, "approval", "NaN", code=2)
    assert "no job 999" in cli("send", 999, "approval", code=1)
    words = ["send", str(job.id), "approval", "-", "--event-id", "e", "--json"]
    for _ in "12":
        sent = invoke([*words, "--url", postgres_url, "--schema", ledger.schema], input='{"by": 7}')
        assert json.loads(sent.stdout) == {"id": job.id, "answer": "sent"}
    drain(ledger)
    assert (job.result(0), len(ledger.admin.signals(job.id))) == ({"by": 7}, 2)
    assert "already settled" in cli("send", job.id, "approval", code=1)
