"""Counts the jobs themselves, to compare with the counts that the ledger keeps."""

_QUEUE = """coalesce(nullif(queue, ''), 'default') collate "C" """
_SETTLED = f"""(
    select state collate "C", task collate "C", {_QUEUE} as queue, id / 1024 as id_range,
        coalesce(batch_id, 0) as batch_id
    from _job join _outcome on job_id = id) settled"""

# What is kept, and what it must equal.
_PAIRS = {
    "totals": (
        "select state, task, queue, kept from totals where kept <> 0",
        f"select state, task, queue, count(*) from {_SETTLED} group by 1, 2, 3",
    ),
    "ranges": (
        f"""select state, task, queue, id_range, batch_id, sum(jobs) from (
            select state, task, queue, id_range, batch_id, jobs from _range_count
            union all
            select state collate "C", task, {_QUEUE}, id_range, coalesce(batch_id, 0), jobs
            from _recent_count where state <> 'pending'
        ) r group by 1, 2, 3, 4, 5 having sum(jobs) <> 0""",
        f"select *, count(*) from {_SETTLED} group by 1, 2, 3, 4, 5",
    ),
    "queues": (
        "select name, pending, failed from queues where pending + failed <> 0",
        """select queue collate "default", count(*) filter (where state = 'pending'),
            count(*) filter (where state = 'failed')
        from jobs where state in ('pending', 'failed') group by 1""",
    ),
    "errors": (
        "select fingerprint, task, queue, retrying, failed from errors",
        """select fingerprint, task, queue, count(*) filter (where state = 'pending'),
            count(*) filter (where state <> 'pending')
        from jobs where fingerprint is not null group by 1, 2, 3""",
    ),
    "failed jobs": (
        "select job_id from _job_error where error_state = 'failed'",
        "select id from jobs where state = 'failed'",
    ),
}


def miscounts(execute):
    """Each row that is only kept, or only counted. The search path is the ledger's schema."""
    both = "with kept as ({}), counted as ({}) "
    both += "select 'kept', * from (table kept except table counted) k union all "
    both += "select 'counted', * from (table counted except table kept) c"
    return [(name, *row) for name, pair in _PAIRS.items() for row in execute(both.format(*pair))]
