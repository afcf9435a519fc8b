"""`ledger.admin`: most of its methods come from its base classes, in the files beside this one."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import IO

from jobledger.admin.access import Access
from jobledger.admin.batches import Batches
from jobledger.admin.doctor import Doctor
from jobledger.admin.groups import Groups
from jobledger.admin.job_repairs import JobRepairs
from jobledger.admin.orphans import RecoveryOptions
from jobledger.admin.recovery import Recovery
from jobledger.admin.repairs import Repairs
from jobledger.admin.retention import Retention
from jobledger.admin.schedules import ScheduleQueries
from jobledger.admin.statistics import Statistics
from jobledger.admin.workflows import Workflows
from jobledger.checks import check_audit, check_incarnation, check_name, check_time
from jobledger.db.embedded import connect_url
from jobledger.db.operation import Query, rows_of
from jobledger.db.postgres_server import PostgresServer
from jobledger.errors import InvalidRequest, SchemaError
from jobledger.features.batches.batch import Batch
from jobledger.features.batches.importing import Imported


class Admin(
    Access,
    Workflows,
    Batches,
    JobRepairs,
    Repairs,
    Groups,
    Statistics,
    Retention,
    ScheduleQueries,
    Doctor,
):
    """`ledger.admin`: every query and repair of the command line and the dashboard.

    Each method blocks, and returns times in UTC. A wrong argument raises InvalidRequest before
    anything changes. A repair takes `why` and `who` for the audit. Provisional: a release may
    change these names.

        for cause in ledger.admin.errors():
            print(cause.task, cause.summary, cause.failed)
    """

    def recovery(
        self,
        *,
        fail: bool = False,
        held: bool = False,
        incarnations: Iterable[str] | None = None,
        tasks: Iterable[str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        why: str | None = None,
        who: str | None = None,
    ) -> Recovery:
        """Prepare to recover the runs of dead relays and agents. Call `plan()` or `apply()` on it.

        The jobs run again, or with `fail` they fail. `held` includes the jobs that
        `on_crash="hold"` keeps for an operator. `incarnations` and `tasks` narrow the runs, and
        `since` and `until` narrow them by their start.

            admin.recovery(tasks=["newsletter"], fail=True, why="too late").apply()
        """
        if isinstance(tasks, str):
            raise InvalidRequest(f"tasks must be a list of names, as in [{tasks!r}]")
        options = RecoveryOptions(
            None if incarnations is None else [check_incarnation(id_) for id_ in incarnations],
            None if tasks is None else [check_name("a task name", task) for task in tasks],
            check_time("since", since),
            check_time("until", until),
            fail,
            held,
            *check_audit(why, who),
        )
        return Recovery(self._database, options)

    def import_lines(
        self,
        task: str,
        source: IO[bytes],
        *,
        batch: str,
        on_progress: Callable[[int, int | None], None] = lambda done, total: None,
    ) -> Imported:
        """Add a job to `batch` for each row of a binary file, as `Batch.add_file` does.

        The task need not be declared. Returns how many rows were read and how many jobs were added.
        """
        return Batch(self._store, batch).add_file(
            task, source, new_task=True, on_progress=on_progress
        )

    def check_exists(self) -> None:
        """Raise SchemaError if an embedded ledger does not exist. Other calls would create it."""
        source = self._database.source or os.environ.get("JOBLEDGER_URL")
        schema = self._database.schema
        if not (isinstance(source, str) and (folder := source.removeprefix("embedded:")) != source):
            return
        fix = "check the name, or run `jobledger migrate` to make one"
        if folder and not PostgresServer(Path(folder).expanduser()).exists:
            raise SchemaError(f"there is no database in {folder}; {fix}")
        with closing(self._database.connection()) as connection:
            found = connection.run(rows_of(Query("select to_regnamespace('{schema}')::text")))
        if not found[0][0]:
            raise SchemaError(f"the database in {folder} has no schema {schema!r}; {fix}")

    def check_schema(self) -> None:
        """Connect, and raise SchemaError if this release cannot use the schema."""
        self._database.check()

    def psql_command(self) -> list[str]:
        """Return the command that opens psql on an embedded database while this process lives.

        Raises InvalidRequest for any other database.
        """
        if not (directory := self._database.address.embedded):
            raise InvalidRequest("the database is not embedded; run psql with its URL")
        psql = shutil.which("psql") or str(PostgresServer(directory).binaries / "psql")
        return [psql, connect_url(directory)]
