"""Retrying or cancelling many jobs.

The preview's form carries the ID of every job that it counted, and the repair takes no other job.
"""

import base64
import zlib
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from jobledger.admin import Admin
from jobledger.durations import parse_time
from jobledger.errors import InvalidRequest
from jobledger.plurals import count_of
from jobledger.web.dashboard.filters import as_query, parse_filters, read_query, states_to_repair
from jobledger.web.dashboard.params import Context, Params, one_of
from jobledger.web.dashboard.progress import Work
from jobledger.web.dashboard.rendering import local_path
from jobledger.web.dashboard.repairs import Answer

SAMPLE_ROWS, LONG_LIST = 10, 1000
# Enough for tens of millions of IDs.
MAX_UNPACKED_BYTES = 100_000_000
_CHANGED = ("retried", "cancelled", "stopping")


def preview(admin: Admin, params: Params) -> Context:
    action, filters = _parse(params)
    fingerprint = filters.get("fingerprint")
    return {
        "action": action,
        "query": as_query(filters),
        "back": local_path(params.get("back", "/jobs")),
        "causes": admin.errors(fingerprint=fingerprint) if fingerprint else [],
        "work": _start_listing(admin, filters),
    }


def apply_preview(admin: Admin, params: Params) -> Work:
    action, filters = _parse(params)
    if not {"listed", "shown_at"} <= params.keys():
        raise InvalidRequest("a repair of many jobs follows its preview; open that first")
    # Leave a job that has failed again since the preview, unless all pending jobs were chosen.
    if filters["state"] != ["pending"] or "fingerprint" in filters:
        until = parse_time(params["shown_at"]) + timedelta(microseconds=1)
        filters["until"] = min(until, filters.get("until", until))
    ids = _unpack_ids(params["listed"])
    return Work(partial(_repair, admin, action, filters, ids, params.get("why")))


def _parse(params: Params) -> tuple[str, dict[str, Any]]:
    action, query = one_of("the repair", params["action"], ("retry", "cancel")), read_query(params)
    if not query:
        raise InvalidRequest("tick some jobs or choose a filter first")
    if not (states := states_to_repair(action, query)):
        raise InvalidRequest(f"{action} changes no job that is {' or '.join(query['state'])}")
    return action, parse_filters(query) | {"state": states}


def _pack_ids(ids: list[int]) -> str:
    """Compress the gaps between ascending IDs. A million in a row take about 3 kB."""
    gaps = " ".join(str(later - earlier) for earlier, later in pairwise([0, *ids]))
    return base64.urlsafe_b64encode(zlib.compress(gaps.encode())).decode()


def _unpack_ids(packed: str) -> list[int]:
    with suppress(ValueError, zlib.error):
        stream = zlib.decompressobj()
        gaps = stream.decompress(base64.urlsafe_b64decode(packed), MAX_UNPACKED_BYTES)
        if stream.eof:
            return list(accumulate(map(int, gaps.split())))
    raise InvalidRequest("the form's list of jobs is damaged or too long; open the preview again")


class _LongSearch(Exception):
    pass


def _refuse_long_search(share: float) -> None:
    if share < 1:
        raise _LongSearch


def _start_listing(admin: Admin, filters: dict[str, Any]) -> Work:
    """Most filters can be counted at once, so the count need not wait for a long list."""
    listing = partial(_list_jobs, admin, filters)
    try:
        jobs = admin.count(on_search=_refuse_long_search, **filters)
    except _LongSearch:
        return Work(listing, is_long=True)
    return Work(listing, f"Listing {count_of(jobs, 'job')}", is_long=jobs > LONG_LIST)


def _list_jobs(admin: Admin, filters: dict[str, Any], work: Work) -> Context:
    shown_at = admin.now()
    ids = admin.job_ids(on_search=work.on_search, **filters)
    if not ids:
        admin.check_names(**filters)
    return {
        "jobs": len(ids),
        "listed": _pack_ids(ids),
        "shown_at": shown_at,
        "sample": admin.jobs(id=ids[-SAMPLE_ROWS:]) if ids else [],
    }


def _repair(
    admin: Admin, action: str, filters: dict[str, Any], ids: list[int], why: str | None, work: Work
) -> Answer:
    repair = admin.retry if action == "retry" else admin.cancel
    work.on_progress(0, len(ids))
    answers = repair(among=ids, why=why, on_progress=work.on_progress, **filters)
    said = [f"{count_of(answers[word], 'job')} {word}." for word in _CHANGED if answers[word]]
    if missed := len(ids) - sum(answers[word] for word in _CHANGED):
        said.append(f"Left alone: {count_of(missed, 'job')} that had changed since the preview.")
    return Answer(" ".join(said) or "No job matched.", "warn" if missed else "good")
