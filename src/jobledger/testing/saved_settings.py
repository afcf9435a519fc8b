"""Undoes the settings that a run makes in a test's transaction: they outlast its savepoint."""

import json
import re
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, event

from jobledger.db.operation import Query, Rows

_CHANGES_SETTING = re.compile(r"\bset_config\b|(^|;)\s*(re)?set\b", re.IGNORECASE)
# Custom settings are in no catalogue, so they are asked for by name.
_CUSTOM_NAME = re.compile(r"[a-zA-Z_]\w*(?:\.\w+)+")

_READ = """
select name, current_setting(name, true) from (
    select name from pg_settings
    where context in ('user', 'superuser') and not starts_with(name, 'transaction_')
    union select json_array_elements_text(%s::json)) s"""
_RESTORE = """
select set_config(key, coalesce(value, ''), true) from json_each_text(%s::json)
where coalesce(current_setting(key, true), '') <> coalesce(value, '') order by key <> 'role'"""


class SavedSettings:
    """Saves the settings' values just before a statement that may change one."""

    def __init__(self, connection: Connection, execute: Callable[[Query], Rows]) -> None:
        self._connection, self._execute = connection, execute
        self._values: dict[str, str | None] = {}
        event.listen(connection, "before_cursor_execute", self._save)

    def _save(self, _: Any, __: Any, statement: str, parameters: Any, *___: Any) -> None:
        self.save_before(statement, parameters)

    def save_before(self, statement: str, parameters: Any) -> None:
        if _CHANGES_SETTING.search(statement):
            names = ["role", *_CUSTOM_NAME.findall(f"{statement} {parameters}")]
            for name, value in self._execute(Query(_READ, (json.dumps(names),))):
                self._values.setdefault(name, value)

    def restore(self) -> None:
        self.close()
        if self._values:
            self._execute(Query(_RESTORE, (json.dumps(self._values),)))

    def close(self) -> None:
        if event.contains(self._connection, "before_cursor_execute", self._save):
            event.remove(self._connection, "before_cursor_execute", self._save)
