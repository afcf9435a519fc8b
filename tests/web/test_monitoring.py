import json
from datetime import UTC, datetime, timedelta

from prometheus_client.parser import text_string_to_metric_families

from jobledger import Fail
from jobledger.admin import HistoryRow
from jobledger.web.dashboard.charts import backlog_chart, throughput_chart
from tests.waiting import wait_until
from tests.web.serving import BEARER

QUEUE = 'a "queue"\\\nof two lines'


def scrape(client):
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(client.get("/metrics", BEARER).text)
        for sample in family.samples
    }


def test_metrics_count_what_happened(client, ledger):
    @ledger.task(queue=QUEUE)
    def halve(n: int) -> int:
        if n % 2:
            raise Fail("odd")
        return n // 2

    ledger.submit_many([halve.request(n) for n in range(5)])
    before = scrape(client)
    assert before["jobledger_jobs_pending", QUEUE, "ready"] == 5
    assert before["jobledger_oldest_ready_seconds", QUEUE] > 0
    assert before["jobledger_faults", "unserved_task"] == 1
    assert before["jobledger_incarnations", "relay", "alive"] == 0

    ledger.relay().run(until_idle=True)
    ledger.queue(QUEUE).pause()
    after = scrape(client)
    assert after["jobledger_jobs_pending", QUEUE, "ready"] == 0
    assert after["jobledger_jobs_settled_total", QUEUE, "done", "halve"] == 3
    assert after["jobledger_jobs_settled_total", QUEUE, "failed", "halve"] == 2
    assert after["jobledger_runs_total", "fatal", QUEUE, "halve"] == 2
    for times in ("wait", "run"):
        assert after[f"jobledger_{times}_seconds_bucket", "300.0", QUEUE, "halve"] == 5
        assert after[f"jobledger_{times}_seconds_sum", QUEUE, "halve"] > 0
    assert after["jobledger_queue_paused", QUEUE] == 1
    assert ("jobledger_faults", "unserved_task") not in after


def test_metrics_show_the_oldest_run_and_overdue_schedules(client, ledger, sql, stranger, claim):
    ledger.ref("t").submit()
    claim(stranger("t"), "t")
    for name in ("paused", "t"):
        ledger.schedules.put(name, ledger.ref(name).request(), every=60)
    ledger.schedules.pause("paused")
    sql("select _shift_clock(1000)")  # `advance` would fire them.
    seen = scrape(client)
    assert 1000 < seen["jobledger_oldest_running_seconds", "default", "t"] < 1100
    assert 940 < seen["jobledger_schedule_overdue_seconds", "t"] < 1100
    assert ("jobledger_schedule_overdue_seconds", "paused") not in seen


def test_health_follows_the_relays(client, ledger):
    @ledger.task(queue="mail")
    def send() -> None: ...

    response = client.get("/health")
    assert (response.status, json.loads(response.text)) == (503, {"status": "no_relay"})
    with ledger.relay(queues=["mail"]):
        wait_until(lambda: client.get("/health").status == 200)
        assert client.get("/health?queue=mail&task=send", BEARER).status == 200
        for other in ("queue=video", "task=encode", "host=another"):
            assert client.get(f"/health?{other}", BEARER).status == 503
    assert client.get("/health").status == 503


def test_health_names_a_failing_service(client, ledger, connect, tune):
    tune(lasting_failure_after=0.1, lock_timeout=0.1)
    with ledger.relay(), connect() as operator:
        operator.execute("lock table _outbox")
        wait_until(lambda: "claimer" in client.get("/health").text)
        public, trusted = client.get("/health"), client.get("/health", BEARER)
        assert (public.status, json.loads(public.text)["status"]) == (503, "failing")
        assert "lock timeout" in trusted.text and "lock timeout" not in public.text
        operator.rollback()
        wait_until(lambda: client.get("/health").status == 200)


def test_charts_sum_throughput_and_keep_the_peak_backlog():
    start = datetime(2030, 1, 1, tzinfo=UTC)
    history = [HistoryRow(start + timedelta(minutes=n), 1000, 0, 0, None) for n in range(360)]
    history[7] = history[7]._replace(failed=1, pending=70)
    history[8] = history[8]._replace(pending=20)
    throughput, backlog = throughput_chart(history), backlog_chart(history)
    assert throughput.columns[1].caption == "00:06 UTC: 6,000 done, 1 failed, 0 cancelled"
    done, failed = throughput.columns[1].bars
    assert (throughput.values[0], done.height) == ("8,000", 75) and failed.height > 1
    assert [column.caption[11:] for column in backlog.columns[:2]] == ["no data", "70 pending"]
