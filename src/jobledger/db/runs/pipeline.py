"""Sends several queries in one round trip.

psycopg's own pipeline waits on the socket for each of its commands, which makes it slower than
separate round trips to a near server. And its last message makes a pooler keep the connection.
"""

from collections.abc import Sequence

from psycopg import DatabaseError, OperationalError, errors
from psycopg.abc import PQGen
from psycopg.generators import fetch_many, send
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from jobledger.db.operation import Query


def send_together(pgconn: PGconn, queries: Sequence[Query]) -> PQGen[bytes]:
    """Pass this to a connection's `wait`. Returns the value of the one query that has a result.

    After a query fails, the rest are not run. Parameters are sent as text.
    """
    pgconn.enter_pipeline_mode()
    for sql, params in queries:
        numbered = sql % tuple(f"${number + 1}" for number in range(len(params)))
        texts = [None if value is None else str(value).encode() for value in params]
        pgconn.send_query_params(numbered.encode(), texts)
    pgconn.pipeline_sync()
    yield from send(pgconn)
    results: list[PGresult] = []
    try:
        # psycopg's `fetch_many` would release the GIL four times for each query, and each release
        # wakes another thread.
        for _ in range(len(queries) + 1):
            while pgconn.is_busy():
                if (yield Wait.R):
                    pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                raise OperationalError("the connection was lost")
            results.append(result)
            if result.status == ExecStatus.FATAL_ERROR:
                results += yield from fetch_many(pgconn)
            elif result.status != ExecStatus.PIPELINE_SYNC:
                pgconn.get_result()  # The None that ends a query's results.
        pgconn.exit_pipeline_mode()
    except DatabaseError:
        _raise_first_error(results)  # The server may have said why it hung up.
        raise
    _raise_first_error(results)
    (result,) = [each for each in results if each.status == ExecStatus.TUPLES_OK]
    return result.get_value(0, 0) or b""


def _raise_first_error(results: list[PGresult]) -> None:
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            try:
                kind = errors.lookup(errors.Diagnostic(result).sqlstate or "")
            except KeyError:
                kind = OperationalError
            raise kind(result.error_message.decode(errors="replace").strip(), info=result)
