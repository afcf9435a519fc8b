"""What the pages about jobs read: a list, a search, one job and its records."""

from functools import partial

from jobledger.admin import Admin, Match
from jobledger.errors import InvalidRequest, JobNotFound
from jobledger.web.dashboard.filters import as_query, parse_filters, read_query, states_to_repair
from jobledger.web.dashboard.params import ROWS, Context, Params, one_of, page_of, parse_id
from jobledger.web.dashboard.rendering import address
from jobledger.web.dashboard.workflow import read_workflow


def jobs(admin: Admin, params: Params) -> Context:
    query = read_query(params)
    context: Context = {"query": query, "jobs": [], "next": None, "causes": [], "repairs": []}
    try:
        filters = parse_filters(query)
        page = admin.job_page(params.get("after"), ROWS, **filters)
        if not page.jobs:
            admin.check_names(**filters)
    except InvalidRequest as error:
        return context | {"error": str(error), "status": 400}
    if "fingerprint" in query:
        context["causes"] = admin.errors(fingerprint=query["fingerprint"])
    if query and (page.jobs or page.next):
        context["repairs"] = [it for it in ("retry", "cancel") if states_to_repair(it, query)]
    is_searching = bool(page.next) and len(page.jobs) < ROWS
    return context | page._asdict() | {"is_searching": is_searching, "page_rows": ROWS}


def find(admin: Admin, params: Params) -> Context:
    """List what the text names, or redirect to it if there is only one match."""
    if not (text := params.get("q", "").strip()):
        return {"redirect": "/jobs"}
    if not (matches := [(match, _path_of(match)) for match in admin.find(text)]):
        raise JobNotFound(
            f"no job has {text!r} as its ID, key, event ID, task, queue, batch or cause. "
            "To search arguments and contexts, write a name and its value, as in customer=7"
        )
    return {"text": text, "matches": matches} if matches[1:] else {"redirect": matches[0][1]}


def job(admin: Admin, params: Params) -> Context:
    detail = admin.job(parse_id("a job ID", params["id"]))
    runs = detail.runs[-ROWS:]
    timeline = [
        (detail.job.accepted_at, "accepted", detail.job),
        *((run.started_at, "started", run) for run in runs),
        *((step.recorded_at, "step", step) for step in detail.steps[-ROWS:]),
        *((event.at, "diagnostic", event) for event in detail.diagnostics[-ROWS:]),
        *((run.ended_at, "ended", run) for run in runs if run.ended_at),
        *((repair.at, "repair", repair) for repair in detail.audit[-ROWS:]),
    ]
    timeline.sort(key=lambda entry: entry[0])
    # A generation can skip a number, so it does not count runs.
    numbers = {run.generation: detail.counts["runs"] - n for n, run in enumerate(reversed(runs))}
    return detail._asdict() | {
        "timeline": timeline,
        "run_numbers": numbers,
        "cut": max(detail.counts.values()) > ROWS,
        "workflow": read_workflow(admin, detail.job.id, params),
    }


def records(admin: Admin, params: Params) -> Context:
    kind = one_of("the list", params["kind"], ("runs", "steps", "diagnostics"))
    detail = admin.job(parse_id("a job ID", params["id"]))
    page = page_of(partial(getattr(admin, kind), detail.job.id), params)
    return page | {"job": detail.job, "kind": kind, "total": detail.counts[kind]}


def _path_of(match: Match) -> str:
    if match.filter in ("id", "batch_id"):
        return f"/{'jobs' if match.filter == 'id' else 'batches'}/{match.value}"
    return address("/jobs", **as_query({match.filter: match.value}))
