"""`decide` and the retry policy: chosen cases, then what holds for any history of a job."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobledger.core.decisions import (
    DISPLACES,
    IDLE,
    AskToStop,
    Command,
    Decision,
    Ended,
    JobFacts,
    Merge,
    Observe,
    Requeue,
    Settle,
    Stage,
    decide,
)
from jobledger.core.lifecycle import (
    AgentPhase,
    EventKind,
    LifecycleEvent,
    TaskState,
    Version,
    is_legal,
)
from jobledger.core.outcomes import Outcome
from jobledger.core.owner import OnBusy
from jobledger.core.retry import (
    FAIL_AFTER_CRASHES,
    FAIL_AFTER_DEATHS,
    FREE_INTERRUPTIONS,
    Backoff,
    FailureCounts,
    GiveUp,
    Hold,
    Policy,
    Rerun,
    after_run,
)

seeded = settings(derandomize=True, deadline=None, database=None)
CLAIMS = (Command.CLAIM, Command.CLAIM_OUTSIDE)


def play(*inputs, **policy):
    now = Decision(JobFacts(Policy(**policy)), IDLE, None)
    for each in inputs:
        now = decide(*now[:3], Ended(each) if isinstance(each, Outcome) else each)
    return now


@pytest.mark.parametrize("outcome", Outcome)
@pytest.mark.parametrize(
    "stops",
    [[Command.CANCEL], [Command.CANCEL, Command.TIME_OUT], [Command.TIME_OUT, Command.CANCEL]],
)
def test_a_cancelled_run_is_abandoned_however_it_ends(stops, outcome):
    end = play(Command.CLAIM, *stops, outcome)
    assert (end.job.state, end.outcome, end.action) == ("cancelled", "abandoned", Settle())


def test_a_run_is_asked_to_stop_once():
    assert play(Command.CLAIM, Command.CANCEL).action == AskToStop()
    assert play(Command.CLAIM, Command.CANCEL, Command.CANCEL).action is None
    assert play(Command.CLAIM, Command.TIME_OUT, Command.CANCEL).action is None


def test_a_result_after_the_timeout_is_a_failed_attempt():
    end = play(Command.CLAIM, Command.TIME_OUT, Outcome.DONE)
    assert (end.job.state, end.outcome, end.job.counts.failures) == ("pending", "timed_out", 1)
    assert isinstance(end.action, Requeue)


def test_a_run_that_may_still_be_working_keeps_its_key_if_the_task_holds():
    def end(*stops):
        return play(Command.CLAIM, *stops, Outcome.CRASHED, hold_on_crash=True).action

    assert end() == end(Command.TIME_OUT) == Hold()
    assert end(Command.CANCEL) == Settle(hold_key=True)


@pytest.mark.parametrize("hold", [False, True])
def test_a_failure_holds_the_key_if_asked(hold):
    assert play(Command.CLAIM, Outcome.FATAL, hold_on_failure=hold).action == Settle(hold)


def test_the_second_crash_isolates():
    crash = [Command.CLAIM, Outcome.CRASHED]
    assert [play(*crash * n).action.isolated for n in (1, 2)] == [False, True]


def test_the_fourth_crash_separates_and_the_tenth_fails():
    crash = [Command.CLAIM, Outcome.CRASHED]
    assert [play(*crash * n).action.separated for n in (3, 4, 9)] == [False, True, True]
    assert play(*crash * 10).action.reason == "poison job: 10 relays died while running it"


def test_where_a_job_cannot_be_isolated_its_later_crashes_cost_attempts():
    crash = [Command.CLAIM_OUTSIDE, Outcome.CRASHED]
    assert [play(*crash * n, free_crashes=2).job.counts.failures for n in (2, 3, 4)] == [0, 1, 2]


def test_only_a_job_that_never_ran_merges():
    assert play(Command.MERGE).action == Merge()
    assert play(Command.CLAIM, Command.MERGE).action is None
    assert play(Command.CLAIM, Outcome.FAILED, Command.MERGE).action is None


def test_only_replace_and_coalesce_displace_the_jobs_ahead():
    assert DISPLACES == {OnBusy.REPLACE: Command.REPLACE, OnBusy.COALESCE: Command.MERGE}


EVERY_STAGE = set(Stage)


@pytest.mark.parametrize(
    ("command", "action", "state", "if_it_never_ran", "if_it_has_run"),
    [
        (Command.CANCEL, Settle(), "cancelled", EVERY_STAGE, EVERY_STAGE),
        (Command.REPLACE, Settle(), "cancelled", *[EVERY_STAGE - {Stage.HELD}] * 2),
        (Command.SUPERSEDE, Settle(), "cancelled", EVERY_STAGE, set()),
        (Command.MERGE, Merge(), "pending", EVERY_STAGE - {Stage.MERGED}, set()),
        (Command.RETRY, Requeue(), "pending", {Stage.HELD}, {Stage.HELD, Stage.TIMER}),
        (Command.COMPLETE, Settle(), "done", {Stage.SUSPENDED}, {Stage.SUSPENDED}),
    ],
)
def test_a_command_acts_only_in_its_stages(command, action, state, if_it_never_ran, if_it_has_run):
    ended = play(Command.CLAIM, Outcome.FAILED).session
    for session, stages in [(None, if_it_never_ran), (ended, if_it_has_run)]:
        for stage in Stage:
            before = Decision(JobFacts(stage=stage), IDLE, session)
            after = decide(*before[:3], command)
            if stage in stages:
                assert (after.action, after.job.state) == (action, state), stage
            else:
                assert after == before, stage


def test_a_running_job_is_stopped_by_replace_and_deaf_to_the_other_commands():
    assert play(Command.CLAIM, Command.REPLACE) == play(Command.CLAIM, Command.CANCEL)
    for command in (Command.SUPERSEDE, Command.RETRY, Command.COMPLETE, Command.FAIL):
        assert play(Command.CLAIM, command) == play(Command.CLAIM)


@pytest.mark.parametrize("outcome", Outcome)
def test_only_a_stopped_runs_report_is_dropped(outcome):
    def run_error(*stops):
        return play(Command.CLAIM, *stops, outcome, timeout=2.5).run_error

    assert run_error() is None
    assert run_error(Command.TIME_OUT) == "timed out after 2.5 s"
    assert run_error(Command.CANCEL) == run_error(Command.TIME_OUT, Command.CANCEL) == ""


def test_a_crash_that_is_held_keeps_its_error_though_the_run_had_timed_out():
    end = play(Command.CLAIM, Command.TIME_OUT, Outcome.CRASHED, hold_on_crash=True)
    assert (end.outcome, end.run_error, end.job.stage) == ("crashed", None, "held")


def test_a_retry_reopens_with_fresh_attempts_unless_done():
    reopened = play(Command.CLAIM, Outcome.FATAL, Command.RETRY)
    assert (reopened.job, reopened.action) == (JobFacts(), Requeue())
    assert play(Command.CLAIM, Outcome.DONE, Command.RETRY).action is None


def test_repeated_disagreement_ends_a_run_and_spends_none_of_the_agents_seqs():
    no, opened = Command.DISOWN, play(Command.CLAIM_OUTSIDE).session.version
    doubted = play(Command.CLAIM_OUTSIDE, no, no, Command.CONFIRM, no, no)
    assert (doubted.outcome, doubted.session.version) == (None, opened)
    assert play(Command.CLAIM_OUTSIDE, no, no, no).outcome == "died"


def test_a_run_that_its_relay_has_lost_is_not_the_jobs_death():
    end = play(*[Command.CLAIM, *[Command.MISS] * 3] * 4)
    assert (end.outcome, end.action) == ("interrupted", Requeue())
    assert end.job.counts == FailureCounts(interruptions=4)
    assert play(Command.CLAIM, *[Command.MISS] * 3, hold_on_crash=True).job.stage == "held"


policies = st.builds(
    Policy,
    max_attempts=st.integers(1, 4),
    backoff=st.just(Backoff()),
    hold_on_crash=st.booleans(),
    hold_on_failure=st.booleans(),
    timeout=st.none() | st.just(5.0),
    free_crashes=st.none(),
)
ends = st.builds(Ended, st.sampled_from(Outcome), st.booleans())
# An agent's event: its kind, and how far its generation and seq are from the watermark.
reports = st.tuples(
    st.sampled_from(EventKind), st.sampled_from([0, 0, 0, -1, 1]), st.integers(0, 2)
)
inputs = st.one_of(
    st.sampled_from(CLAIMS),
    st.sampled_from(Command),
    ends,
    st.sampled_from(Stage),
    reports,
)


@settings(seeded, max_examples=200)
@given(policies, st.lists(inputs, min_size=15, max_size=40))
def test_any_history_keeps_the_promises(policy, history):
    now = Decision(JobFacts(policy), IDLE, None)
    for each in history:
        if type(each) is Stage:  # SQL moves a job between stages while it waits.
            if now.job.state is TaskState.PENDING and now.owner == IDLE:
                now = now._replace(job=now.job._replace(stage=each))
            continue
        if type(each) is tuple:
            generation, seq = now.session.version if now.session else (1, 0)
            each = Observe(LifecycleEvent(each[0], Version(generation + each[1], seq + each[2])))
        before, now = now, decide(*now[:3], each)
        was_pending, is_pending = (one.job.state is TaskState.PENDING for one in (before, now))

        assert isinstance(now.action, Settle) == (was_pending and not is_pending)
        if not was_pending and (each is not Command.RETRY or before.job.state is TaskState.DONE):
            assert now == Decision(*before[:3])
        live = now.session is not None and now.session.agent is not AgentPhase.GONE
        assert live == (now.owner != IDLE)
        assert is_pending or not live
        assert now.job.stage is None or (is_pending and not live)
        assert (now.outcome is not None) == (before.owner != IDLE and not live)
        assert now.session is None or is_legal(now.session)
        assert before.session is None or now.session.version >= before.session.version
        if live and before.owner == IDLE:
            # The store opens sessions without loading them, which rests on this.
            first = play(each).session
            generation = before.session.version.generation + 1 if before.session else 1
            assert now.session == first._replace(version=Version(generation, first.version.seq))


@seeded
@given(policies, st.lists(st.sampled_from(Outcome), min_size=40, max_size=40))
def test_bad_runs_are_bounded_and_only_the_jobs_own_cost_attempts(policy, outcomes):
    past = FailureCounts()
    for outcome in outcomes:
        before, (past, then) = past, after_run(policy, past, outcome)
        assert 0 <= sum(past) - sum(before) <= 1
        if outcome in (Outcome.RELEASED, Outcome.SNOOZED, Outcome.STOPPED, Outcome.CRASHED):
            assert past.failures == before.failures
            is_poison = outcome is Outcome.CRASHED and past.crashes >= FAIL_AFTER_CRASHES
            assert isinstance(then, GiveUp) == (is_poison and not policy.hold_on_crash)
        if isinstance(then, GiveUp):
            break
        assert past.failures < policy.max_attempts
        assert past.deaths < FAIL_AFTER_DEATHS
        assert past.interruptions <= FREE_INTERRUPTIONS
        assert isinstance(then, Rerun) or policy.hold_on_crash
        if past.failures > before.failures:
            assert 0 < then.earliest <= then.latest


@seeded
@given(
    st.builds(Backoff, st.floats(0, 1e6), st.floats(1, 1e3), st.floats(0, 1e9), st.floats(0, 1)),
    st.integers(1, 2**31),
    st.floats(0, 1),
)
def test_a_backoff_grows_and_stays_within_its_bounds(backoff, failures, chance):
    assert 0 <= backoff.delay(failures, chance) <= backoff.delay(failures, 0) <= backoff.longest
    assert backoff.delay(failures, 0) <= backoff.delay(failures + 1, 0)


def test_a_zero_backoff_stays_zero():
    assert Backoff(first=0.0).delay(1000, 0) == 0
