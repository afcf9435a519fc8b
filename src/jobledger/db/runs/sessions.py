"""The sessions that handlers get: the application's own kind, tied to a run's transaction."""

from typing import Any, Protocol

from sqlalchemy import Connection, Engine, event
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import Session, SessionTransaction, sessionmaker

from jobledger.errors import InvalidRequest

# Its `commit` only flushes, since it joins a transaction that it does not own.
_FIXED = {"join_transaction_mode": "rollback_only", "expire_on_commit": False}


class Owner(Protocol):
    # A write to make as soon as the transaction has a connection.
    first: Any
    borrower: Any

    def connection(self) -> Connection: ...
    def check_current(self) -> None: ...
    def on_session_commit(self) -> None: ...


class RunSession(Session):
    run_transaction: Owner
    # Whether the application's class has a `commit` of its own.
    overrides_commit = False
    # A session's transaction starts on the connection only at the session's own next statement.
    # A borrower's statements before that are beyond its rollback.
    started_transaction: object = None
    has_missed_statements = has_incomplete_rollback = False

    def get_bind(self, *args: Any, **kwargs: Any) -> Connection:
        return self.run_transaction.connection()

    def begin(self, nested: bool = False) -> SessionTransaction:
        begun = super().begin(nested)
        if nested:
            self.connection()  # Set the savepoint now, before any statement of a borrower.
        return begun

    def note_borrowed_statement(self) -> None:
        if (current := self.get_transaction()) is None:
            self.has_missed_statements |= self.join_transaction_mode == "create_savepoint"
        else:
            self.has_missed_statements |= current is not self.started_transaction

    def commit(self) -> None:
        if self.run_transaction.first:
            self.connection()
        super().commit()

    def rollback(self) -> None:
        self.run_transaction.first, borrower = None, self.run_transaction.borrower
        if borrower and self.is_active:
            self.connection()  # A session that has made no query would roll nothing back.
        super().rollback()
        if borrower:
            borrower.after_rollback()

    def flush_for_commit(self) -> bool:
        """Flush. Returns True if the slower `commit` would do nothing more."""
        listeners = self.dispatch
        if self.overrides_commit or listeners.before_commit or len(listeners.after_commit) > 1:
            return False
        self.flush()
        # A listener of the flush may have changed more.
        return not (self.new or self.deleted or self.identity_map.check_modified())


def _on_begin(session: RunSession, *_: object) -> None:
    session.started_transaction = session.get_transaction()
    if session.join_transaction_mode == "rollback_only":  # Its rollback now undoes everything.
        session.has_missed_statements = False


def _on_rollback(session: RunSession, ended: SessionTransaction) -> None:
    session.has_incomplete_rollback |= session.has_missed_statements and ended.parent is None


def _on_commit(session: RunSession) -> None:
    if not session.in_nested_transaction():
        session.has_missed_statements = False
        session.run_transaction.on_session_commit()


def _on_attach(session: RunSession, _: object) -> None:
    session.run_transaction.check_current()


class Sessions:
    """`maker` is the application's sessionmaker, blocking or async, or None."""

    def __init__(self, maker: Any) -> None:
        self._async_class: type[AsyncSession] = AsyncSession
        options: dict[str, Any] = {}
        base: Any = getattr(maker, "session_factory", maker) or Session
        if isinstance(base, async_sessionmaker):
            self._async_class, options = base.class_, dict(base.kw)
            base = options.pop("sync_session_class", None) or base.class_.sync_session_class
        if isinstance(base, sessionmaker):
            base, options = base.class_, base.kw | options
        if not isinstance(base, type) or not issubclass(base, Session):
            raise InvalidRequest(
                f"sessionmaker must be a sessionmaker or an async_sessionmaker, not {maker!r}"
            )
        binds = [options.pop("bind", None), *(options.pop("binds", None) or {}).values()]
        engines = [getattr(bind, "sync_engine", bind).engine for bind in binds if bind is not None]
        if len({engine.url for engine in engines}) > 1 or issubclass(base, ShardedSession):
            raise InvalidRequest(
                "the sessionmaker's binds or shards name several databases, and run.db commits on "
                "one; give the ledger a sessionmaker for its own database"
            )
        if options.get("twophase"):
            raise InvalidRequest("run.db cannot use a sessionmaker that has twophase=True")
        self.engine: Engine | None = engines[0] if engines else None
        self._options = options | _FIXED
        members = {"overrides_commit": base.commit is not Session.commit}
        self._class: Any = type("RunSession", (RunSession, base), members)
        # First, so that the application's `after_commit` listeners follow the real commit.
        event.listen(self._class, "after_commit", _on_commit, insert=True)
        event.listen(self._class, "after_begin", _on_begin)
        event.listen(self._class, "after_soft_rollback", _on_rollback)
        event.listen(self._class, "before_attach", _on_attach)
        # SQLAlchemy gives a class its parents' listeners at its first use, with no lock. A thread
        # that came in the middle would miss them, a row filter included.
        _ = object.__new__(self._class).dispatch

    def blocking(self, owner: Owner) -> Session:
        session: RunSession = self._class(**self._options)
        session.run_transaction = owner
        return session

    def awaitable(self, owner: Owner, *mixins: type) -> AsyncSession:
        kind: Any = self._async_class
        if mixins:
            kind = type(kind.__name__, (*mixins, kind), {})
        session = kind(sync_session_class=self._class, **self._options)
        session.sync_session.run_transaction = owner
        return session  # type: ignore[no-any-return]
