"""When a run may wait.

A suspended job starts again from the top, and only what was recorded keeps it on the same branch.
"""

from typing import NamedTuple


class RunFacts(NamedTuple):
    """What a run has done when it comes to a wait."""

    # The step that the wait is inside.
    inside: str | None = None
    # A step or a wait that is running at the same time.
    beside: str | None = None
    # A step that raised, and whose error the handler caught.
    caught: str | None = None
    # It has written, submitted or sent something outside every step.
    has_written: bool = False


def refusal_of(name: str, run: RunFacts) -> str | None:
    """Why the wait is refused, with the fix; None if it is allowed."""
    if run.inside is not None:
        return (
            f"the wait {name!r} is inside the step {run.inside!r}, which would start again after "
            "it; end the step first, and wait in the handler itself"
        )
    if run.beside is not None:
        return (
            f"{name!r} is beside {run.beside!r}, and a run that waits can do nothing else; finish "
            "one before the other, or make them tasks and pass them to run.gather()"
        )
    if run.caught is not None:
        return (
            f"the wait {name!r} follows the step {run.caught!r}, whose error was caught but is not "
            "recorded, so the next run might go another way; catch the error inside the step and "
            "return it as a value, or make the step a task and use run.call()"
        )
    if run.has_written:
        return (
            f"the wait {name!r} follows a write or a submit outside any step, which would be "
            "rolled back while the job waits; put that in run.step(), or after the last wait"
        )
    return None
