"""The pages that only read, and what the plain lists among them read.

A page's template has the name of its function.
"""

from functools import partial

from jobledger.admin import Admin
from jobledger.web.dashboard import jobs, overview
from jobledger.web.dashboard.batches import batch
from jobledger.web.dashboard.params import (
    ROWS,
    Context,
    Page,
    Params,
    one_of,
    optional_id,
    page_after,
    page_of,
)

FLEET_ROWS, ENDED_ROWS = 200, 20


def faults(admin: Admin, params: Params) -> Context:
    kind = params.get("kind")
    page = page_of(partial(admin.faults, kind=kind), params)
    return page | {"kind": kind, "counts": admin.fault_counts()}


def groups(admin: Admin, params: Params) -> Context:
    wanted = {name: params[name] for name in ("group", "task") if name in params}
    page = page_of(lambda skip, limit: admin.groups(skip + limit, **wanted)[skip:], params)
    return page | {"wanted": wanted}


def keys(admin: Admin, params: Params) -> Context:
    return page_after(admin.keys(params.get("after"), ROWS + 1), "key")


def relays(admin: Admin, params: Params) -> Context:
    fleet = admin.incarnations(FLEET_ROWS, ENDED_ROWS)
    return {"fleet": fleet, "counts": admin.incarnation_counts()}


def batches(admin: Admin, params: Params) -> Context:
    rows = admin.batches(optional_id(params, "after"), ROWS + 1)
    ids = [row.final_job_id for row in rows if row.final_job_id]
    finals = admin.jobs(len(ids), id=ids) if ids else []
    return page_after(rows, "id") | {"final_jobs": {job.id: job for job in finals}}


def schedules(admin: Admin, params: Params) -> Context:
    order = one_of("order", params.get("order", "soonest"), ("soonest", "name"))
    prefix = params.get("prefix", "")
    page = admin.schedule_page(params.get("after"), ROWS, prefix, order == "soonest")
    return {"order": order, "prefix": prefix, **page._asdict()}


def audit(admin: Admin, params: Params) -> Context:
    wanted = {name: params[name] for name in ("action", "who") if name in params}
    if "action" in wanted:
        wanted["action"] = wanted["action"].strip().replace(" ", "_")
    if "job_id" in params:
        wanted["job_id"] = optional_id(params, "job_id")
    rows = admin.audit(optional_id(params, "after"), ROWS + 1, **wanted)
    return page_after(rows, "id") | {"wanted": wanted}


PAGES: dict[str, Page] = {
    "/": overview.overview,
    "/errors": overview.errors,
    "/tasks": overview.tasks,
    "/tasks/timings": overview.task,
    "/find": jobs.find,
    "/jobs": jobs.jobs,
    "/jobs/{id}": jobs.job,
    "/jobs/{id}/{kind}": jobs.records,
    "/faults": faults,
    "/groups": groups,
    "/keys": keys,
    "/relays": relays,
    "/batches": batches,
    "/batches/{id}": batch,
    "/schedules": schedules,
    "/audit": audit,
}
