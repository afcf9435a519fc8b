"""Internal timings and sizes that tests change. They are not settings: users never need to."""

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    """Times are in seconds."""

    # How long a relay waits for the reply to one of its own statements, and for a lock in it.
    statement_timeout: float = 10.0
    lock_timeout: float = 3.0
    # How long a checkpoint, chunk or progress waits while some transaction has locked its run.
    locked_run_timeout: float = 60.0
    close_extra_connection_after: float = 5.0
    # A service's failure becomes a fault once it has lasted this long.
    lasting_failure_after: float = 5.0
    summarise_failures_every: float = 10.0
    stalled_after: float = 15.0
    loop_blocked_after: float = 1.0
    # After this long without a reply on `run.db`, the server is asked whether it is working on one.
    suspect_connection_after: float = 3.0
    close_idle_connection_after: float = 30.0
    # The longest time between polls of an idle relay, and of one that has work.
    idle_poll: float = 0.1
    busy_poll: float = 0.025
    # Where dead rows make a survey of the outbox slow, surveys are spaced out by up to this.
    max_survey_gap: float = 0.7
    retry_refused_claim_after: float = 2.0
    reconcile_every: float = 5.0
    declare_schedules_every: float = 3.0
    # How often to ask again whether a schedule's database is this relay's, after a failure.
    ask_named_database_every: float = 30.0
    retention_every: float = 2.0
    fork_check_timeout: float = 3.0
    # For each lifespan's code after its `yield`.
    lifespan_exit_timeout: float = 5.0
    # How long a server caches a token's access.
    token_memory: float = 1.0
    # How long `migrate` keeps trying for its locks.
    migrate_timeout: float = 600.0
    # `migrate` installs functions that fail on a name that is both a variable and a column.
    refuse_ambiguous_sql: bool = False
    # A page of a search that has no index ends after this long, however short it is.
    search_page_seconds: float = 0.06
    # Rows in one statement.
    batch_chunk: int = 1000
    prune_chunk: int = 2000
    search_rows: int = 5000
    # `recover` tries locked rows this often: an ended backend takes a moment to release its locks.
    recover_tries: int = 20
    # `doctor` reports a table with more dead rows than this.
    bloat_rows: int = 100_000


tuning = Tuning()
