"""What the pages about the ledger's health read: the overview, errors and tasks."""

from datetime import timedelta
from functools import partial

from jobledger.admin import Admin, TaskRow
from jobledger.web.dashboard import charts
from jobledger.web.dashboard.params import Context, Params, one_of, page_of

# The minutes that the charts can cover.
SPANS = {"1h": 60, "6h": 360, "24h": 1440}
TASK_SPANS = {"15m": 15, **SPANS, "7d": 10080}
CAUSES = 5
# The span in which the overview looks for slower tasks. A longer one would notice them later.
RECENT = "15m"
# The rows of `queues` that stand for a paused task or subscription start with these.
_NOT_QUEUES = ("task:", "deliver:")
_OVERDUE = timedelta(seconds=20)
# A p95 is slower once it has doubled and grown by these seconds, over at least `_MIN_RUNS`.
_MIN_GROWTH = {"wait": 5.0, "run": 0.1}
_MIN_RUNS = 5


def overview(admin: Admin, params: Params) -> Context:
    span, chosen = one_of("span", params.get("span", "1h"), SPANS), params.get("queue")
    rows = [queue for queue in admin.queues() if chosen in (None, queue.name)]
    paused = [row for row in rows if row.name.startswith(_NOT_QUEUES) and not row.pending]
    history = admin.history(SPANS[span], chosen)
    # A relay's sample may be a minute old, or missing when it matters most.
    history[-1] = history[-1]._replace(pending=sum(queue.pending for queue in rows))
    tasks = [task for task in admin.tasks(TASK_SPANS[RECENT]) if chosen in (None, task.queue)]
    return {
        "spans": SPANS,
        "span": span,
        "chosen": chosen,
        "queues": [row for row in rows if row not in paused],
        "paused": [row for row in paused if row.paused],
        "history": history,
        "throughput": charts.throughput_chart(history),
        "backlog": charts.backlog_chart(history),
        "relays": admin.live_relays(),
        "fault_counts": admin.fault_counts(),
        "causes": admin.errors(CAUSES, queue=chosen),
        "retrying": sum(task.retrying for task in tasks),
        "recent": RECENT,
        "slower": [task for task in tasks if slower_in(task)],
        "overdue": _overdue(admin),
    }


def errors(admin: Admin, params: Params) -> Context:
    wanted = {name: params[name] for name in ("task", "queue") if name in params}
    page = page_of(partial(admin.errors, **wanted), params)
    return page | {"wanted": wanted, "counts": admin.error_counts()}


def tasks(admin: Admin, params: Params) -> Context:
    span = one_of("span", params.get("span", "1h"), TASK_SPANS)
    overdue, named = _overdue(admin), params.get("name", "")
    every = admin.tasks(TASK_SPANS[span])
    rows = [row for row in every if named.casefold() in row.name.casefold()]
    # Those in trouble come first, and otherwise keep their order at each refresh.
    rows.sort(key=lambda row: not (slower_in(row) or row.failed_runs or row.name in overdue))
    return page_of(lambda skip, limit: rows[skip : skip + limit], params) | {
        "spans": TASK_SPANS,
        "span": span,
        "named": named,
        "overdue": overdue,
        "slower_in": slower_in,
        "paused_at": {row.name: row.paused_at for row in every},
        "subscriptions": admin.subscriptions(),
    }


def task(admin: Admin, params: Params) -> Context:
    span = one_of("span", params.get("span", "1h"), TASK_SPANS)
    name, queue = params.get("name", ""), params.get("queue")
    stats = admin.task_stats(name, TASK_SPANS[span], queue)
    rows = [it for it in admin.tasks(TASK_SPANS[span]) if it.name == name]
    if not (rows := [it for it in rows if queue in (None, it.queue)]):
        admin.check_names(task=name, queue=queue)
    return {
        "spans": TASK_SPANS,
        "span": span,
        "name": name,
        "queue": queue,
        "rows": rows,
        "overdue": _overdue(admin),
        "slower_in": slower_in,
        "waits": charts.times_chart(stats, "wait"),
        "run_times": charts.times_chart(stats, "run"),
        "runs": charts.runs_chart(stats),
        "causes": admin.errors(CAUSES, task=name, queue=queue),
    }


def slower_in(task: TaskRow) -> list[str]:
    """Which of "wait" and "run" take much longer than they did in the day before."""
    found = []
    for measure, growth in _MIN_GROWTH.items():
        now, earlier = getattr(task, f"{measure}_p95"), getattr(task, f"earlier_{measure}_p95")
        is_known = task.runs >= _MIN_RUNS and None not in (now, earlier)
        if is_known and now >= max(2 * earlier, earlier + growth):
            found.append(measure)
    return found


def _overdue(admin: Admin) -> dict[str, timedelta]:
    return {task: late for task, late in admin.overdue_schedules().items() if late > _OVERDUE}
