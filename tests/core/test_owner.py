"""The owner core: each row of its table, then what holds for any sequence of events."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobledger.core.owner import (
    AskJobToStop,
    OnBusy,
    Owner,
    Phase,
    RejectBusy,
    ReportAbandoned,
    ReportFinished,
    RequestCancel,
    RequestRun,
    RunId,
    ScheduledWake,
    StartJob,
    UserRequested,
    WorkEnded,
    transition,
)

RUN = RunId("a", 2)
IDLE, RUNNING, STOPPING = Owner(), Owner(Phase.RUNNING, 7, RUN), Owner(Phase.STOPPING, 7, RUN)
REASONS = [UserRequested(), ScheduledWake("tick")]


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize("on_busy", OnBusy)
def test_an_idle_owner_starts_the_job_with_its_reason(reason, on_busy):
    started = RUNNING, (StartJob(7, RUN, reason),)
    assert transition(IDLE, RequestRun(7, RUN, reason, on_busy)) == started


@pytest.mark.parametrize("owner", [RUNNING, STOPPING])
@pytest.mark.parametrize("on_busy", OnBusy)
@pytest.mark.parametrize("job_id", [7, 8])
def test_a_taken_owner_rejects_and_names_the_request(owner, on_busy, job_id):
    request = RequestRun(job_id, RunId("a", 3), on_busy=on_busy)
    assert transition(owner, request) == (owner, (RejectBusy(request),))


def test_cancelling_the_active_job_asks_it_to_stop():
    assert transition(RUNNING, RequestCancel(7)) == (STOPPING, (AskJobToStop(RUN),))


@pytest.mark.parametrize(
    ("owner", "job_id"), [(IDLE, 7), (RUNNING, 8), (STOPPING, 7), (STOPPING, 8)]
)
def test_any_other_cancel_does_nothing(owner, job_id):
    assert transition(owner, RequestCancel(job_id)) == (owner, ())


@pytest.mark.parametrize("outcome", ["done", "failed", "crashed"])
def test_an_end_is_reported_as_abandoned_only_after_a_cancel(outcome):
    assert transition(RUNNING, WorkEnded(RUN, outcome)) == (IDLE, (ReportFinished(RUN, outcome),))
    assert transition(STOPPING, WorkEnded(RUN, outcome)) == (IDLE, (ReportAbandoned(RUN),))


@pytest.mark.parametrize("owner", [IDLE, RUNNING, STOPPING])
@pytest.mark.parametrize("run", [RunId("a", 1), RunId("a", 3), RunId("b", 2)])
def test_the_end_of_another_run_does_nothing(owner, run):
    assert transition(owner, WorkEnded(run, "done")) == (owner, ())


def test_a_repeated_end_does_nothing():
    assert transition(IDLE, WorkEnded(RUN, "done")) == (IDLE, ())


jobs = st.integers(1, 2)
runs = st.builds(RunId, st.sampled_from("ab"), st.just(1))
events = st.one_of(
    st.builds(RequestRun, jobs, runs, st.sampled_from(REASONS), st.sampled_from(OnBusy)),
    st.builds(RequestCancel, jobs),
    st.builds(WorkEnded, runs, st.just("done")),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(events, min_size=10, max_size=40))
def test_each_run_is_alone_is_stopped_at_most_once_and_is_reported_once(history):
    owner, live, asked = IDLE, None, False
    for event in history:
        owner, effects = transition(owner, event)
        for effect in effects:
            match effect:
                case StartJob(run_id=run_id):
                    assert live is None
                    live, asked = run_id, False
                case AskJobToStop(run_id):
                    assert (run_id, asked) == (live, False)
                    asked = True
                case ReportFinished(run_id) | ReportAbandoned(run_id):
                    assert (run_id, asked) == (live, isinstance(effect, ReportAbandoned))
                    live = None
                case _:
                    assert live is not None
        assert owner.run_id == live
        assert (owner == IDLE) == (live is None)
