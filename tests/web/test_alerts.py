"""The example's alert rules, as Prometheus itself evaluates them."""

import json
import re
import subprocess

import pytest

from tests.manual.pages import DOCS, ROOT
from tests.programs import require_program
from tests.web.serving import BEARER

RULES = ROOT / "examples/prometheus/alerts.yml"
ALERTS = re.findall(r"- alert: (\w+)", RULES.read_text())

# For each alert, the series that make it fire within 2.5 hours, with a value for each minute.
TROUBLES = {
    "JobledgerJobsRetrying": {'jobs_retrying{task="t"}': "50x150"},
    "JobledgerJobsFailed": {'jobs_settled_total{state="failed"}': "0x145 1x5"},
    "JobledgerMostRunsFail": {
        'runs_total{outcome="timed_out"}': "0+9x150",
        'runs_total{outcome="done"}': "0+5x150",
    },
    "JobledgerTaskSlow": {
        'run_seconds_bucket{le="1.0"}': "0+60x120 7200x30",
        'run_seconds_bucket{le="10.0"}': "0+60x151",
        'run_seconds_bucket{le="+Inf"}': "0+60x151",
    },
    "JobledgerRunTooLong": {"oldest_running_seconds": "0+60x150"},
    "JobledgerQueueBehind": {"oldest_ready_seconds": "0+60x150", "queue_paused": "0x150"},
    "JobledgerLeftPaused": {"oldest_ready_seconds": "0+60x150", "queue_paused": "1x150"},
    "JobledgerScheduleOverdue": {"schedule_overdue_seconds": "0+60x150"},
    "JobledgerNoRelay": {'incarnations{kind="relay",status="alive"}': "0x150"},
    "JobledgerRelayStuck": {'faults{kind="stalled"}': "1x150"},
    "JobledgerNeedsAnOperator": {'faults{kind="held_key"}': "1x150"},
    "JobledgerUnreachable": {'up{job="jobledger"}': "0x150"},
}


@pytest.fixture
def promtool(tmp_path):
    program = require_program("promtool")

    def promtool(*words, text=None):
        done = subprocess.run([program, *words], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def expect(*cases, at):
        """Each case is some series, and exactly the alerts whose expressions they make true."""
        tests = [
            {
                "interval": "1m",
                "input_series": [{"series": name, "values": v} for name, v in series.items()],
                "promql_expr_test": [
                    {
                        "expr": "group by (alertname) (ALERTS)",
                        "eval_time": at,
                        "exp_samples": [
                            {"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts
                        ],
                    }
                ],
            }
            for series, alerts in cases
        ]
        file = tmp_path / "cases.yml"
        file.write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
        promtool("test", "rules", file)

    promtool.expect = expect
    return promtool


def test_each_trouble_raises_its_own_alert_and_no_other(promtool):
    promtool("check", "rules", "--lint-fatal", RULES)
    cases = [
        ({re.sub("^(?!up)", "jobledger_", name): v for name, v in TROUBLES[alert].items()}, [alert])
        for alert in ALERTS
    ]
    promtool.expect(*cases, at="150m")


def test_failures_before_a_task_s_first_scrape_raise_an_alert(promtool):
    failed, any_queue = 'jobledger_jobs_settled_total{state="failed"}', "jobledger_queue_paused"
    promtool.expect(
        ({failed: "_x25 9x5", any_queue: "0x30"}, ["JobledgerJobsFailed"]),
        ({failed: "9x30", any_queue: "0x30"}, []),
        # Prometheus itself is new, and the failures may be old.
        ({failed: "_x25 9x5", any_queue: "_x25 0x5"}, []),
        at="30m",
    )


def test_each_alert_has_its_entry_in_the_runbook():
    sections = {
        re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")): text
        for title, text in re.findall(
            r"(?ms)^## (.+?)\n(.*?)(?=^## |\Z)", (DOCS / "guides/runbook.md").read_text()
        )
    }
    anchors = re.findall(r"runbook: docs/guides/runbook.md#(.+)", RULES.read_text())
    for alert, anchor in zip(ALERTS, anchors, strict=True):
        assert f"`{alert}`" in sections[anchor]


def test_jobs_that_have_failed_once_make_an_alert_true(promtool, client, ledger):
    @ledger.task(backoff=600)
    async def charge(n: int):
        if n:
            raise OSError(n)

    def work_and_scrape(numbers):
        ledger.submit_many([charge.request(n) for n in numbers])
        ledger.relay().run(until_idle=True)
        text = client.get("/metrics", BEARER).text
        promtool("check", "metrics", text=text)
        samples = (line.rpartition(" ") for line in text.splitlines() if line[0] != "#")
        return text, {name: value for name, _, value in samples}

    _, healthy = work_and_scrape([0])
    assert healthy['jobledger_runs_total{outcome="fatal",queue="default",task="charge"}'] == "0.0"
    text, failing = work_and_scrape(range(1, 21))
    promtool.expect(
        (healthy, ["JobledgerNoRelay"]),
        (failing, ["JobledgerNoRelay", "JobledgerJobsRetrying"]),
        at="0m",
    )
    for name in set(re.findall(r"jobledger_\w+", RULES.read_text())):
        assert re.sub("_bucket$", "", name) in text
