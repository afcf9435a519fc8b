"""What workflow.html reads: a job's waits, its signals and its tree."""

from typing import Any

from jobledger.admin import Admin
from jobledger.web.dashboard.params import Params, optional_id

ROWS = 20


def read_workflow(admin: Admin, job_id: int, params: Params) -> dict[str, Any]:
    relation, parts = params.get("relation"), dict[str, Any]()
    for name, read in ("waits", admin.waits), ("signals", admin.signals):
        skip = optional_id(params, f"skip_{name}") or 0
        rows = read(job_id, skip, ROWS + 1)
        parts[name] = {"rows": rows[:ROWS], "skip": skip, "next": rows[ROWS:] and skip + ROWS}
    tree = admin.tree(job_id, relation, optional_id(params, "relatives_after"), ROWS)
    return parts | {"tree": tree, "relation": relation}
