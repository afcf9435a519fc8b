import re
from pathlib import Path

from jobledger import Fail, current_run

DOCS = Path(__file__).parents[2] / "docs"


def sql_blocks(page):
    return re.findall(r"```sql\n(.*?)```", (DOCS / "guides" / page).read_text(), re.S)


def test_each_query_finds_something_and_each_repair_works(ledger, sql, drain, stranger, claim):
    @ledger.task(on_failure="hold")
    async def charge():
        raise Fail("declined")

    @ledger.task
    def circular():
        run = current_run()
        run.call("child", circular.using(depends_on=[run.job_id]).request())

    failed = charge.using(key="account:7", event_id="order:42").submit()
    circular.submit()
    drain()
    mistake = ledger.ref("newsletter").submit(customer=7)
    ledger.schedules.put("nightly", charge.request(), cron="0 0 1 1 *")
    ledger.ref("report").submit()
    claim(stranger("report"), "report")
    sql("update _incarnation set host = 'worker-3' where ended_at is null")

    for query in sql_blocks("runbook.md"):
        assert sql(query), query
    assert (failed.snapshot().state, mistake.snapshot().state) == ("pending", "cancelled")
    assert [row.action for row in sql("select action from audit order by id")] == [
        "release_key",
        "cancel",
        "pause",
        "retry",
        "resume",
        "cancel",
        "declare_dead",
    ]


def test_the_manual_s_statements_run(connect, schema):
    connection = connect()
    script = "".join(sql_blocks("operating.md")).replace("jobledger.", f"{schema}.")
    for role in ("shop", "support", "on_call"):
        connection.execute(f"create role {schema}_{role}")
        script = script.replace(f"'{role}'", f"'{schema}_{role}'")
    connection.execute(script)
    assert connection.execute("select count(*) from audit").fetchone() == (2,)
    connection.rollback()
