"""The wait for children: `call` and `gather`."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from pydantic_core import from_json

from jobledger.engine.results.results import read_results
from jobledger.engine.submit.requests import Request, check_request, complete_options
from jobledger.errors import InvalidRequest, JobCancelled, JobFailed, LedgerError
from jobledger.features.steps.checkpoints import Checkpoint, Checkpoints
from jobledger.features.steps.waits.wait import Calls, Wait
from jobledger.relay.execution import Execution

# One statement stores them all, and must end well within its timeout.
MAX_CHILDREN, MAX_CHARACTERS = 200_000, 64 * 1024 * 1024
_NOT_FOR_CHILDREN = {"event_id", "wake", "on_busy"}


class Gather(Wait):
    kinds = ("children",)

    def __init__(
        self,
        execution: Execution,
        known: Checkpoints,
        name: str,
        requests: Iterable[Request[Any]],
        return_exceptions: bool = False,
    ) -> None:
        super().__init__(execution, known, name)
        self._requests, self._return_exceptions = requests, return_exceptions

    def _ask(self) -> tuple[dict[str, Any], str]:
        if isinstance(self._requests, Request):
            raise InvalidRequest("gather() takes a list of requests; for one, use call()")
        requests, size = [], 0
        for request in islice(self._requests, MAX_CHILDREN + 1):
            requests.append(check_request(request))
            if (size := size + len(request.arguments)) > MAX_CHARACTERS:
                break
        for own in {request.options for request in requests}:
            if refused := _NOT_FOR_CHILDREN & from_json(own).keys():
                raise InvalidRequest(
                    f"a child takes no {min(refused)}: it belongs to its parent alone, and the "
                    "wait's name has it submitted only once; leave that option out"
                )
        options = complete_options(self._execution.context.store, requests)
        if len(requests) > MAX_CHILDREN or size + sum(map(len, options)) > MAX_CHARACTERS:
            raise InvalidRequest(
                f"one gather() takes {MAX_CHILDREN:,} requests and {MAX_CHARACTERS >> 20} MiB; "
                "split it into several, or use a batch"
            )
        children = [
            f'{{"args":{request.arguments},{own[1:]}'
            for request, own in zip(requests, options, strict=True)
        ]
        return {"awaited": len(children)}, ",".join(children)

    def _answer(self, outcome: Checkpoint) -> Calls[list[Any]]:
        children = from_json(outcome.result)
        errors = {
            job_id: self._as_outcome(_error_of(job_id, state, text))
            for job_id, _, state, text in children
            if state != "done"
        }
        if errors and not self._return_exceptions:
            raise errors[min(errors)]
        large = [job_id for job_id, *_, text in children if text is None]
        results = (yield self._run(read_results(large))) if large else {}
        codec_for = self._execution.context.store.registry.result_codec
        return [
            errors.get(job_id) or self._decode(codec_for(task, result), result)
            for job_id, task, _, text in children
            for result in [results[job_id] if text is None else text]
        ]


def _error_of(job_id: int, state: str, error: str) -> LedgerError:
    if state == "failed":
        return JobFailed(job_id, error)
    return JobCancelled(f"job {job_id} was cancelled" + f": {error}" * bool(error))
