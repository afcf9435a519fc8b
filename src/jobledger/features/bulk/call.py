"""One call of a bulk task's handler: the rows that it is given, and an end for each job."""

from functools import cached_property
from typing import Any, NoReturn

from jobledger.engine.claim.claims import Claim
from jobledger.engine.settle.writing import Change
from jobledger.engine.store import Store
from jobledger.errors import Fail, InvalidRequest, RunReplaced
from jobledger.plurals import count_of
from jobledger.relay.execution import Execution
from jobledger.relay.failures import judge_failure
from jobledger.relay.handler import DONE
from jobledger.values import UnknownField

_NO_RESULT = Change(DONE)
_INSTEAD = {
    "args": "the handler's rows are their arguments",
    "step": "write through run.db, or submit a job of an ordinary task for work that needs steps",
    "wait": "use an ordinary task for work that sleeps, or waits for signals or children",
    "emit": "return a result for each row, or use an ordinary task",
    "progress": "put the jobs in a batch and read its counts, or use an ordinary task",
}


class BulkCall(Execution):
    is_bulk = True

    def __str__(self) -> str:
        others = f" and {len(self.claims) - 1} more" if len(self.claims) > 1 else ""
        return f"job {self.claims[0].job_id}{others} ({self.spec.name})"

    @cached_property
    def _decoded(self) -> tuple[list[Any], dict[int, BaseException]]:
        """The rows, and the error of each job whose arguments do not fit, by its index in
        `claims`."""
        rows, decode = [], self.spec.decode
        unfit: dict[int, BaseException] = {}
        for place, claim in enumerate(self.claims):
            try:
                rows.append(decode(claim.args))
            except Exception as error:
                is_final = isinstance(error, InvalidRequest) and not isinstance(error, UnknownField)
                unfit[place] = Fail(error) if is_final else error
        return rows, unfit

    def arguments(self) -> dict[str, Any]:
        return {"rows": self._decoded[0].copy()}

    def served_claims(self) -> list[Claim]:
        unfit = self._decoded[1]
        return [claim for place, claim in enumerate(self.claims) if place not in unfit]

    def only_claim(self, member: str) -> NoReturn:
        instead = _INSTEAD.get(
            member, "run.jobs has each job's ID, key, attempt and idempotency key"
        )
        subject = "a wait" if member == "wait" else f"run.{member}"
        raise Fail(
            f"{subject} is about one job, and a call of the bulk task {self.spec.name} serves "
            f"many; {instead}"
        )

    @property
    def has_key(self) -> bool:
        return any(claim.key is not None for claim in self.claims)

    def passed_on(self, store: Store) -> dict[str, Any]:
        options = super().passed_on(store)
        if any(claim.suppress_reports for claim in self.claims):
            options["suppress_reports"] = True
        return options

    def replaced_error(self) -> RunReplaced:
        return RunReplaced("this call no longer owns all of its jobs; its writes are refused")

    def record_results(self, value: Any) -> None:
        rows, unfit = self._decoded
        if value is None and not unfit:
            self.ends = [_NO_RESULT] * len(self.claims)
            return
        if value is not None and (not isinstance(value, list | tuple) or len(value) != len(rows)):
            is_list = isinstance(value, list | tuple)
            given = count_of(len(value), "result") if is_list else f"a {type(value).__name__}"
            raise Fail(
                f"{self.spec.name} returned {given} for {count_of(len(rows), 'row')}; return None, "
                "or a list with a result or an exception for each row, in their order"
            )
        results, ends, failed = iter(value or ()), [], []
        for place, claim in enumerate(self.claims):
            result = unfit[place] if place in unfit else next(results, None)
            if isinstance(result, BaseException):
                alone = Execution(self.context, self.spec, (claim,))
                alone.started = True
                failed.append((alone, judge_failure(alone, result, by_handler=True)))
                ends.append(alone.ends[0])
            else:
                ends.append(self._done(result))
        self.ends, self.failed_alone = ends, failed

    def _done(self, result: Any) -> Change:
        if result is None:
            return _NO_RESULT
        try:
            return Change(DONE, self.spec.signature.result.encode(result))
        except InvalidRequest as error:
            # Fail the whole call, since the handler's writes assume that this job is done.
            raise Fail(error) from None
