-- One row: the Alembic revision that the tables are at.
create table jobledger_version (version_num varchar(32) constraint jobledger_version_pkc primary key);

-- One row. Its random ID sets this ledger's idempotency keys apart from any other's.
create table _ledger (id uuid primary key);
insert into _ledger values (gen_random_uuid());

-- Each release that has been installed. `hash` ends the names of its private routines.
create table _release (
    hash text primary key,
    installed_at timestamptz not null default clock_timestamp(),
    -- What each access gives: `Release.grants`.
    grants jsonb not null,
    -- Its routines have been dropped.
    retired boolean not null default false,
    -- Of the routines as they were installed, so that `migrate` can tell when one is damaged.
    checksum text
);

-- The revisions whose backfill has not finished, and how far each has come.
create table _backfill (revision text primary key, after bigint default 0);

-- Empty in production. Each row moves the ledger's clock; `testing.advance` adds them.
create table _clock_shift (id bigserial primary key, shift interval not null);

-- Always empty. A role has an access if it has a privilege on that column, which is how `migrate`
-- knows whom to grant a new release's routines to.
create table _access (submit boolean, follow boolean, read boolean, repair boolean, signal boolean);
