"""Where a job's group comes from, and where it goes."""

import psycopg
import pytest

from jobledger import InvalidRequest, current_run


@pytest.fixture
def seen(ledger):
    @ledger.task
    def seen():
        return current_run().group

    return seen


def test_follow_ups_inherit_the_group_unless_they_say_otherwise(ledger, seen, drain):
    @ledger.task
    def parent():
        tasks = seen, seen.using(group="zed"), seen.using(group=None), seen.using(tx=None)
        jobs = [task.submit() for task in tasks]
        jobs += ledger.submit_many(task.using(context={"a": 1}).request() for task in tasks[:3])
        return [job.id for job in jobs]

    job = parent.using(group="acme").submit()
    drain()
    children = [ledger.job(id).snapshot() for id in job.result(0)]
    wanted = ["acme", "zed", None, "acme", "acme", "zed", None]
    assert [child.result for child in children] == wanted
    assert [child.group_name for child in children] == wanted


def test_messages_reports_and_their_deliveries_inherit_it(ledger, seen, drain, sql):
    @ledger.task
    def parent():
        ledger.publish("news", {})
        ledger.publish("news", {}, group=None)

    ledger.subscribe("reader", "news", seen)
    ledger.subscribe("ends", "job.done", seen, task=parent)
    parent.using(group="acme").submit()
    sql("select publish('news', '{}', group_name => 'zed')")
    drain()
    found = sql("select task, result from jobs where task like 'deliver:%' order by task, id")
    assert [tuple(row) for row in found] == [
        ("deliver:ends", "acme"),
        *[("deliver:reader", group) for group in ("zed", "acme", None)],
    ]


def test_sql_submits_into_a_group(ledger, seen, drain, sql):
    ((id,),) = sql("select submit(%s, '{}'::jsonb, group_name => 'a \"b\" ''c')", seen.name)
    drain()
    assert ledger.job(id).result(0) == 'a "b" \'c'


@pytest.mark.parametrize("group", ["", "x" * 201])
def test_a_bad_name_is_refused(seen, sql, group):
    with pytest.raises(InvalidRequest, match="group must be 1 to 200 bytes"):
        seen.using(group=group)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="group name must be 1 to 200"):
        sql("select submit('seen', group_name => %s)", group)
