# Name this file under rule_files. The thresholds are starting points, to be fitted to your work.
# Each `runbook` is a section of docs/guides/runbook.md.
groups:
  - name: jobledger
    rules:
      - alert: JobledgerJobsRetrying
        expr: jobledger_jobs_retrying >= 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs of {{ $labels.task }} have failed, and wait for another try"
          runbook: docs/guides/runbook.md#jobs-are-in-backoff

      - alert: JobledgerJobsFailed
        # The second part is for a new task or queue whose jobs fail before its first scrape.
        expr: >-
          increase(jobledger_jobs_settled_total{state="failed"}[15m]) > 0
          or (
            (jobledger_jobs_settled_total{state="failed"} > 0 unless jobledger_jobs_settled_total offset 15m)
            and on (job, instance) jobledger_queue_paused offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: "Jobs of {{ $labels.task }} have failed for good"
          runbook: docs/guides/runbook.md#what-is-failing

      - alert: JobledgerMostRunsFail
        expr: >-
          sum without (outcome) (increase(jobledger_runs_total{outcome=~"failed|fatal|timed_out|interrupted|died"}[5m])) >= 10
          and
          sum without (outcome) (increase(jobledger_runs_total{outcome=~"failed|fatal|timed_out|interrupted|died"}[5m]))
          > 0.5 * sum without (outcome) (increase(jobledger_runs_total[5m]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over half of the runs of {{ $labels.task }} fail"
          runbook: docs/guides/runbook.md#a-bad-deploy

      - alert: JobledgerTaskSlow
        expr: >-
          histogram_quantile(0.95, rate(jobledger_run_seconds_bucket[10m])) > 1
          and
          histogram_quantile(0.95, rate(jobledger_run_seconds_bucket[10m]))
          > 3 * histogram_quantile(0.95, rate(jobledger_run_seconds_bucket[1d] offset 1h))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} takes over three times as long as it did"
          runbook: docs/guides/runbook.md#which-task-became-slow

      - alert: JobledgerRunTooLong
        expr: jobledger_oldest_running_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "A run of {{ $labels.task }} has lasted {{ $value | humanizeDuration }}"
          runbook: docs/guides/runbook.md#what-has-been-running-longest

      - alert: JobledgerQueueBehind
        expr: jobledger_oldest_ready_seconds > 300 unless jobledger_queue_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} is {{ $value | humanizeDuration }} behind"
          runbook: docs/guides/runbook.md#why-is-nothing-starting

      - alert: JobledgerLeftPaused
        expr: jobledger_queue_paused == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has been paused for two hours"
          runbook: docs/guides/runbook.md#who-changed-what

      - alert: JobledgerScheduleOverdue
        expr: jobledger_schedule_overdue_seconds > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A schedule of {{ $labels.task }} is {{ $value | humanizeDuration }} late"
          runbook: docs/guides/runbook.md#a-schedule-is-overdue

      - alert: JobledgerNoRelay
        expr: jobledger_incarnations{kind="relay", status="alive"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No relay is alive
          runbook: docs/guides/runbook.md#are-the-relays-alive

      - alert: JobledgerRelayStuck
        expr: jobledger_faults{kind=~"stalled|blocked_loop|failing_service|will_not_stop|unrecovered_runs"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A relay is stuck: {{ $labels.kind }}"
          runbook: docs/guides/runbook.md#a-relay-hangs

      - alert: JobledgerNeedsAnOperator
        expr: jobledger_faults{kind!~"stalled|blocked_loop|failing_service|will_not_stop|unrecovered_runs"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} faults of the kind {{ $labels.kind }}"
          runbook: docs/guides/runbook.md#what-needs-me

      - alert: JobledgerUnreachable
        expr: up{job="jobledger"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server is down, or cannot read the ledger, so no other alert can fire
          runbook: docs/guides/runbook.md#there-are-no-metrics
