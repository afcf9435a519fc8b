"""A child process: it runs one handler at a time for its relay, and dies with it."""

import asyncio
import contextvars
import importlib
import json
import logging
import math
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from jobledger import sentry
from jobledger.core.outcomes import StopCause
from jobledger.db.identity import Identity
from jobledger.engine.claim.claims import Claim
from jobledger.engine.store import Store, owning_process
from jobledger.errors import LedgerError
from jobledger.logging import JsonFormatter, log_to_stderr
from jobledger.registry import Registry
from jobledger.relay import forks
from jobledger.relay.error_text import describe_error
from jobledger.relay.execution import Execution, new_execution
from jobledger.relay.handler import aexecute, execute
from jobledger.relay.lifespans import Lifespans, has_async_lifespan, lifespans_of
from jobledger.relay.run_context import RunContext
from jobledger.relay.workers.child_limits import resident_bytes
from jobledger.relay.workers.child_records import ChildRecorder
from jobledger.relay.workers.handler_loop import HandlerLoop, run_loop
from jobledger.service import Service

log = logging.getLogger("jobledger.run")

# The answers to a request, besides an error. A child that is unfit must be replaced.
STARTED, UNFIT = "started", "unfit"


def settings_message(context: RunContext) -> dict[str, Any]:
    """The first message to a child. It has the password, so it must not be on a command line."""
    database = context.store.database
    logs_json = any(isinstance(each.formatter, JsonFormatter) for each in logging.root.handlers)
    return {
        "settings": database.address.settings,
        "made_by_on": _as_given_to_on(context.store),
        "has_engine": database.address.engine is not None,
        "schema": database.schema,
        "declared_schema": database.declared_schema,
        "ledger_id": database.ledger_id,
        "identity": database.identity,
        "pooled": database.pooled,
        "incarnation": context.incarnation,
        "included": context.store.registry.included,
        "setup_modules": context.store.registry.setup_modules,
        "declared": list(context.store.registry.names()),
        "lifespans": [lifespan.name for lifespan in lifespans_of(context.store.registry)],
        "middleware": context.store.registry.middleware_names,
        "path": [str(entry) for entry in sys.path],
        "log_level": logging.root.level,
        "log_format": "json" if logs_json else "text",
    }


def _as_given_to_on(store: Store) -> list[Any] | None:
    """Identifies a store made by `on` to a child: its URL, and whether it was given objects."""
    for (source, sessionmaker), other in store.origin.others.copy().items():
        if other is store:
            has_objects = hasattr(source, "pool") or sessionmaker is not None
            return [str(getattr(source, "url", source)), has_objects]
    return None


def _find_other(origin: Store, given: list[Any]) -> Store:
    for other in origin.others.values():
        if _as_given_to_on(other) == given:
            return other
    if given[1]:
        raise LedgerError(
            "its imports do not make the relay's ledger.on(...), whose engine or sessionmaker "
            "run.db must follow; call that at the top of a module, and ledger.include() the module"
        )
    return origin.on(given[0])


def _ending(execution: Execution) -> list[Any]:
    return [execution.ends, execution.committed, execution.lanes, execution.must_split]


class Worker:
    def __init__(self, pipe: Connection, store: Store | None) -> None:
        self._pipe = pipe
        self._settings = json.loads(pipe.recv_bytes())
        self._recorder = ChildRecorder(self._send)
        self._context = self._new_context(store) if store else None
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._runner: asyncio.Runner | HandlerLoop = asyncio.Runner()
        self._sending = threading.RLock()
        self._lifespans: Lifespans | None = None
        self._is_fork = store is not None
        self._execution: Execution | None = None
        sys.path[:] = self._settings["path"]

    @owning_process()
    def work(self) -> None:
        forks.in_child()
        threading.Thread(target=self._listen, daemon=True).start()
        check = Service("connection check").run_blocking
        threading.Thread(
            target=check, args=(self._check_connections, threading.Event()), daemon=True
        ).start()
        while "leave" not in (request := self._requests.get()):
            if self._lifespans and self._lifespans.broken.done():
                self._send(UNFIT)
                continue
            try:
                execution = self._execution = self._prepare(request)
            except BaseException as error:
                self._send(describe_error(error))
                continue
            execution.on_ended, execution.on_blocked = self._send_ends, self._send_blocked
            registry = execution.context.store.registry
            declared = registry.count()
            self._send(STARTED)
            self._recorder.serve(execution.claims[0].sequence)
            if execution.spec.is_async:
                self._runner.run(self._aexecute(execution), context=contextvars.Context())
            else:
                contextvars.Context().run(execute, execution)
            if registry.count() != declared:
                self._warn_of_declarations(execution)
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            execution.follow_ups = None
            self._recorder.serve(None)
            size = resident_bytes() if request["measure"] else 0
            self._send([*_ending(execution), size])
        if self._lifespans:
            run_loop(asyncio.new_event_loop(), self._lifespans.leave())
        if self._is_fork:
            sentry.flush()  # A fork runs no `atexit` function, which is where the SDK does this.
        forks.flush_streams()

    def _new_context(self, store: Store) -> RunContext:
        return RunContext(store, self._settings["incarnation"], 1, recorder=self._recorder)

    def _prepare(self, request: dict[str, Any]) -> Execution:
        name, settings = request["task"], self._settings
        if not self._is_fork:
            for module in (*settings["included"], *settings["setup_modules"], request["module"]):
                importlib.import_module(module)
            log_to_stderr(settings["log_level"], settings["log_format"])
        if self._context is None:
            stores = [
                store
                for store in Store.every
                if store.database.declared_schema == settings["declared_schema"]
                and getattr(store.registry.tasks.get(name), "module", None) == request["module"]
            ]
            if not stores:
                raise LedgerError(f"importing {request['module']} does not declare {name}")
            store = stores[0].origin
            if settings["made_by_on"]:
                store = _find_other(store, settings["made_by_on"])
            database = store.database
            database.schema = settings["schema"]
            engine = database.source
            database.configure(settings["settings"])
            if settings["has_engine"] and (hasattr(engine, "pool") or callable(engine)):
                database.address.engine = engine  # It knows the password, once that has changed.
            database.ledger_id, database.pooled = settings["ledger_id"], settings["pooled"]
            database.identity = Identity(*settings["identity"])
            self._context = self._new_context(store)
        self._check_middleware(self._context.store.registry)
        if self._lifespans is None:
            self._lifespans = self._enter_lifespans(self._context.store.registry)
        if name not in self._context.store.registry.tasks:
            raise LedgerError(f"it does not know {name}; declare that before the relay starts")
        claims = [Claim(*claim) for claim in request["claims"]]
        return new_execution(self._context, self._context.store.registry.tasks[name], claims)

    def _check_middleware(self, registry: Registry) -> None:
        if missing := set(self._settings["middleware"]) - set(registry.middleware_names):
            raise LedgerError(
                f"importing {', '.join(self._settings['setup_modules'])} does not declare "
                f"middleware {min(missing)}; declare it whenever its module is imported"
            )

    def _enter_lifespans(self, registry: Registry) -> Lifespans:
        handler_loop = HandlerLoop()
        lifespans = Lifespans(lifespans_of(registry), lambda: handler_loop.loop)
        if missing := set(self._settings["lifespans"]) - {each.name for each in lifespans.declared}:
            raise LedgerError(
                f"importing {', '.join(self._settings['setup_modules'])} does not declare lifespan "
                f"{min(missing)}; declare it whenever its module is imported"
            )
        if has_async_lifespan(registry):
            # Its background tasks go on between jobs, and beside `def` handlers.
            self._runner = handler_loop
        if lifespans.declared:
            run_loop(asyncio.new_event_loop(), lifespans.enter())
        return lifespans

    def _warn_of_declarations(self, execution: Execution) -> None:
        """Not an error: the handler may have imported a module only to submit its tasks."""
        if unknown := execution.context.store.registry.names() - set(self._settings["declared"]):
            self._settings["declared"] += unknown
            log.warning(
                "%s declared %s in a child process, where its relay cannot see that; import the "
                "module before the relay starts",
                *(str(execution), ", ".join(sorted(unknown))),
            )

    @staticmethod
    async def _aexecute(execution: Execution) -> None:
        if task := asyncio.current_task():
            execution.loop, execution.interrupt = task.get_loop(), task.cancel
        await aexecute(execution)

    def _send(self, message: Any) -> None:
        with self._sending:
            self._pipe.send_bytes(json.dumps(message).encode())

    def _send_ends(self, execution: Execution) -> None:
        """Sends the outcome early, so it counts even if a middleware then hangs or exits."""
        self._send({"ended": _ending(execution)})

    def _send_blocked(self, execution: Execution) -> None:
        if not execution.context.is_forked:
            # A thread may outlive its run, but must send nothing after the run's final message.
            with self._sending:
                if not execution.closed:
                    is_blocked = execution.blocked_until == math.inf
                    self._send({"blocked": [is_blocked, execution.blocked_on]})

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message, execution = json.loads(self._pipe.recv_bytes()), self._execution
                if "answer" in message:
                    self._recorder.on_answer(message)
                elif "stop" not in message:
                    self._requests.put(message)
                elif execution is not None and execution.claims[0].sequence == message["sequence"]:
                    execution.ask_to_stop(StopCause(message["stop"]))
                    # Send the stack now, since the child may be killed. Nothing may follow the
                    # run's final message.
                    with self._sending:
                        if execution.location and not execution.closed:
                            self._send({"location": execution.location})
        os.killpg(0, signal.SIGKILL)

    def _check_connections(self) -> float:
        if self._context:
            self._context.run(self._context.cut_stuck_connections())
        return 1
