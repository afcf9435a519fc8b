"""What workflow.html reads: a job's waits, its signals and its tree."""

import re
from collections.abc import Mapping
from typing import Any

from jobledger.admin import Admin
from jobledger.errors import InvalidRequest

ROWS = 20


def read_workflow(admin: Admin, job_id: int, params: Mapping[str, str]) -> dict[str, Any]:
    relation, parts = params.get("relation"), dict[str, Any]()
    for name, read in ("waits", admin.waits), ("signals", admin.signals):
        skip = _parse_count(params, f"skip_{name}") or 0
        rows = read(job_id, skip, ROWS + 1)
        parts[name] = {"rows": rows[:ROWS], "skip": skip, "next": rows[ROWS:] and skip + ROWS}
    tree = admin.tree(job_id, relation, _parse_count(params, "relatives_after"), ROWS)
    return parts | {"tree": tree, "relation": relation}


def _parse_count(params: Mapping[str, str], name: str) -> int | None:
    if name in params and not re.fullmatch(r"[0-9]{1,19}", params[name]):
        raise InvalidRequest(f"{name} must be a whole number, not {params[name]!r}")
    return int(params[name]) if name in params else None
