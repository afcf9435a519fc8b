"""What a claim reads follows its own size, and neither the groups nor the backlogs around it."""

import json

import pytest

from jobledger import testing
from jobledger.core.decisions import Command
from jobledger.engine.claim.claims import first_session
from jobledger.engine.claim.lanes import Lane
from jobledger.engine.groups.lines import clean_up_groups
from jobledger.engine.needs import Needs
from tests.engine.test_costs import reads  # noqa: F401
from tests.waiting import wait_until

TABLES = "outbox live_run job group_turn group_line group_notice group_start group_setting"
ROOM = 20
OTHER_SNAPSHOTS = """select pid from pg_stat_activity
    where datname = current_database() and backend_xmin is not null and pid <> pg_backend_pid()"""


@pytest.fixture(params=["analysed when empty", "analysed when full", "never analysed"])
def analyse(request, sql):
    tables = [f"_{name}" for name in TABLES.split()]
    for table in tables:
        sql(f"alter table {table} set (autovacuum_enabled = off)")

    def analyse(moment="analysed when full"):
        if request.param == moment:
            sql(f"analyze {', '.join(tables)}")

    analyse("analysed when empty")
    return analyse


def test_a_claim_and_a_survey_read_no_more_among_many(
    ledger,
    declare,
    fill,
    claimer,
    sql,
    reads,  # noqa: F811
    analyse,
):
    task = declare(group_concurrency=2, group_rate=(3, 3600))
    relay = claimer()
    ledger.admin.pause_group("paused")
    lane = Lane(task.name, "default", Needs.GROUP, task._spec.rules, (0, 0), quota=ROOM)
    claim = (
        f"select count(*) from _claim_jobs('{relay.id}', 1000000, "
        f"'{json.dumps([lane.as_parameter(0)])}', '{first_session(Command.CLAIM)}', 1000000)"
    )

    def costs_among(count):
        # Groups at their concurrency and at their rate; and two long backlogs that may not start.
        fill(task, [f"running {count} {n}" for n in range(count)] * 3 + ["long"] * 5 * count)
        fill(task, ["paused"] * 5 * count)
        relay.claim(1_000_000)
        fill(task, [f"metered {count} {n}" for n in range(count)] * 4)
        for _ in range(2):
            relay.end(relay.claim(1_000_000))
        fill(task, [f"free {count} {n}" for n in range(ROOM + count)] * 2)
        relay.admit()
        fill(task, [f"new {count} {n}" for n in range(5)])
        analyse()
        # The first readers mark the dead rows of all that, unless autovacuum still sees them.
        wait_until(lambda: not sql(OTHER_SNAPSHOTS))
        sql("select _survey_outbox(null)"), sql("begin"), sql(claim), sql("rollback")
        ((before,),) = sql("select count(*) from _live_run")
        costs = reads(claim), reads("select _survey_outbox(null)")
        assert sql("select count(*) from _live_run") == [(before + ROOM,)]
        return costs

    # The plans are made for one job, and kept.
    fill(task, "a")
    assert sql(claim) == [(1,)]
    few, many = costs_among(10), costs_among(600)
    assert max(few[0], many[0]) < 12 * ROOM and max(few[1], many[1]) < 20


def test_a_backlog_of_notices_hides_no_newcomer(declare, fill, claimer, sql):
    task = declare()
    relay = claimer()
    sql(
        "select count(submit(%s, group_name => 'a')) from generate_series(1, 3000)",
        task.name,
    )
    fill(task, "n")
    sql("select _admit_groups(100)")
    relay.admit = lambda: None
    assert relay.groups(2) == "an"
    assert sql("select count(*) > 1000 from _group_notice") == [(True,)]


def test_a_change_of_limits_reaches_the_blocked_groups_in_pages(declare, fill, claimer, sql):
    groups = [f"group {n}" for n in range(60)]
    for name in ("other", "sync"):
        fill(declare(name, group_concurrency=1), groups * 2)
    relay = claimer()
    assert len(relay.claim(1000)) == 120
    sql("""select _declare_tasks(jsonb_build_object(name, options || '{"group_concurrency": 2}'))
        from _task where name = 'sync'""")
    sql("select _update_lines('sync', 0, 7)")
    assert sql("select count(*) from _group_notice") == [(1,)]
    assert sql("select count(*) from _group_turn where blocked_by is null") == [(4,)]
    while sql("select _update_lines('sync', 0, 7)") != [(0,)]:
        pass
    assert sorted(claim.group for claim in relay.claim(1000)) == sorted(groups)


def test_an_unused_line_is_deleted_and_its_groups_still_come_back(
    ledger, declare, fill, claimer, sql
):
    task = declare(group_concurrency=1)
    relay = claimer()
    ledger.admin.pause_group("p")
    for queue, groups in {"emptied": "a", "limited": "bb", "paused": "p"}.items():
        fill(task, groups, queue=queue)
    claims = relay.claim(9)

    def lines_after(seconds):
        testing.advance(ledger, seconds)
        ledger._database.run(clean_up_groups())
        return [queue for (queue,) in sql("select queue from _group_line order by queue")]

    assert lines_after(0) == ["emptied", "limited", "paused"]
    assert lines_after(3700) == ["limited"]
    relay.end(claims)
    ledger.admin.resume_group("p")
    fill(task, "a", queue="emptied")
    assert sorted(relay.groups(9)) == ["a", "b", "p"]
