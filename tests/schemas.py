"""Passes a migrated schema from one test to the next: migrating takes longer than most tests.

It is emptied in between. One that a test has altered, or left a relay on, is dropped instead.
"""

import uuid

import psycopg

from jobledger import Ledger

# `migrate` fills these.
_KEPT = ["_ledger", "_release", "jobledger_version"]
_RELATIONS = "select oid from pg_class where relnamespace = %(schema)s::text::regnamespace"
# A change to a row of the catalog gives it a new xmin.
_VERSIONS = f"""
select count(*), sum(xmin::text::bigint) from (
    select xmin from pg_namespace where nspname = %(schema)s::text
    union all select xmin from pg_class where relnamespace = %(schema)s::text::regnamespace
    union all select xmin from pg_proc where pronamespace = %(schema)s::text::regnamespace
    union all select xmin from pg_type where typnamespace = %(schema)s::text::regnamespace
    union all select xmin from pg_constraint where connamespace = %(schema)s::text::regnamespace
    union all select xmin from pg_attribute where attrelid in ({_RELATIONS})
    union all select xmin from pg_rewrite where ev_class in ({_RELATIONS})
    union all select xmin from pg_trigger where tgrelid in ({_RELATIONS})
    union all select xmin from pg_sequence where seqrelid in ({_RELATIONS})
    union all select xmin from {{schema}}._release
    union all select xmin from {{schema}}.jobledger_version
    union all select xmin from {{schema}}._incarnation where ended_at is null) rows"""
_USED_TABLES = """
select string_agg(oid::regclass::text, ', ') from pg_class
where relnamespace = %s::text::regnamespace and relkind = 'r' and relname <> all(%s)
    and pg_relation_size(oid) > 0"""
_RESTART_SEQUENCES = """
select setval(oid, 1, false) from pg_class
where relnamespace = %s::text::regnamespace and relkind = 'S'"""


def new_name():
    return f"test_{uuid.uuid4().hex[:12]}"


class Schemas:
    def __init__(self, url):
        self._url, self._spare = url, None
        self._versions = {}

    def take_migrated(self):
        name, self._spare = self._spare, None
        if name is None:
            Ledger(self._url, name := new_name()).migrate()
            with self._connect() as connection:
                self._versions[name] = _read_versions(connection, name)
        return name

    def give_back(self, name):
        with self._connect() as connection:
            versions = self._versions.pop(name, None)
            if versions and versions == _read_versions(connection, name):
                _empty(connection, name)
                self._spare, self._versions[name] = name, _read_versions(connection, name)
            else:
                connection.execute(f"drop schema if exists {name} cascade")

    def drop_spare(self):
        if name := self._spare:
            self._spare = self._versions[name] = None
            self.give_back(name)

    def _connect(self):
        return psycopg.connect(self._url, autocommit=True, options="-c lock_timeout=10s -c jit=off")


def _read_versions(connection, name):
    try:
        return connection.execute(_VERSIONS.format(schema=name), {"schema": name}).fetchone()
    except psycopg.ProgrammingError:  # The test has dropped a part of it.
        return None


def _empty(connection, name):
    if used := connection.execute(_USED_TABLES, [name, _KEPT]).fetchone()[0]:
        connection.execute(f"truncate {used}")
    connection.execute(_RESTART_SEQUENCES, [name])
    connection.execute(f"update {name}._ledger set id = gen_random_uuid()")
