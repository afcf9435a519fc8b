"""Random workflows under random operators, whose transactions stay open while jobs run.

The model is only what must hold at the end. Everything happens on one thread, so a seed repeats.
"""

import json
from collections import defaultdict
from itertools import count
from random import Random

import psycopg
import pytest

from jobledger import (
    Fail,
    JobCancelled,
    JobFailed,
    LedgerError,
    Suspended,
    WaitTimeout,
    current_run,
    testing,
)
from jobledger.engine.wait.review import review_waits
from tests.recounting import miscounts

ERRORS = (JobFailed, JobCancelled, WaitTimeout)
WAITING_FOR_NOTHING = """
select id, waiting_on from jobs j, lateral (
    select array_agg(a.state) as states from awaited_jobs e left join jobs a on a.id = awaited_id
    where e.job_id = j.id) awaited
where state = 'pending' and not coalesce(case split_part(waiting_on, ' ', 1)
    when 'behind' then true
    when 'sleeping' then true
    when 'signal' then not exists (select from signals where job_id = j.id and read_by is null)
    when 'children' then 'pending' = any(states) and array_position(states, null) is null
    when 'depends' then 'pending' = any(states) and states <@ '{pending,done}'
    end, false)"""


def draw_program(random, depth=0):
    """Each instruction is [what, its argument, whether its error is caught]."""
    kinds = ["step", "sleep", "receive", "receive", "flaky"] + ["gather"] * (2 - depth)

    def argument(kind):
        if kind == "gather":
            return [draw_program(random, depth + 1) for _ in range(random.randint(1, 2))]
        return random.choice([0, 50, 100, *[None] * (kind == "receive")])

    drawn = random.choices(kinds, k=random.randint(2, 4 - depth))
    return [[kind, argument(kind), random.random() < 0.6] for kind in drawn]


class World:
    def __init__(self, seed, ledger, connect, sql):
        self.random, self.ledger, self.sql = Random(seed), ledger, sql
        # The first commits each statement. A lock that another holds refuses a statement at once.
        self.operators = [connect(autocommit=n == 0) for n in range(3)]
        for db in self.operators:
            db.execute("set lock_timeout = 1")
            db.commit()
        self.numbers, self.is_calm = count(1), False
        # For each job and name, what each run got from that step or wait.
        self.answers = defaultdict(list)
        # The job to which each value was sent, once that has committed; and until then.
        self.sent, self.sending = {}, defaultdict(dict)
        self.flow = ledger.task(name="flow", max_attempts=1)(self.follow)

    def follow(self, program: list) -> None:
        run = current_run()
        for n, (kind, argument, is_caught) in enumerate(program):
            answers = self.answers[run.job_id, f"{n} {kind}"]
            try:
                answers.append(self.carry_out(run, f"{n} {kind}", kind, argument))
            except ERRORS as error:
                # A retry takes back an error that failed the job, so only a caught one must stand.
                if not is_caught:
                    raise
                answers.append(str(error))
            except Suspended:
                self.race_suspension(run.job_id)
                raise

    def race_suspension(self, job_id):
        """Between the wait's record and the job's suspension, as another relay reviews."""
        if self.random.random() < 0.3:
            self.send(job_id, self.operators[0])
        if not self.is_calm and self.random.random() < 0.5:
            self.random.choice([self.send, self.advance, self.repair])(job_id)
        self.ledger._database.run(review_waits())

    def carry_out(self, run, name, kind, argument):
        if kind == "flaky" and not self.is_calm and self.random.random() < 0.3:
            raise Fail("as planned")
        if kind == "step":
            return run.step(name, next, self.numbers)
        if kind == "sleep":
            return run.sleep(name, argument)
        if kind == "receive":
            return run.receive(name, "value", timeout=argument)
        if kind == "gather":
            return run.gather(name, [self.flow.request(program) for program in argument])
        return None

    def any_job(self, where="true"):
        rows = self.sql(f"select id from jobs where {where} order by id")
        return self.random.choice(rows).id if rows else 0

    def attempt(self, db, statement, *params):
        try:
            return db.execute(statement, params).fetchone()[0]
        except (psycopg.errors.LockNotAvailable, psycopg.errors.NoDataFound):
            self.finish(db, commits=False)

    def finish(self, db=None, commits=None):
        db = db or self.random.choice(self.operators)
        commits = self.random.random() < 0.8 if commits is None else commits
        db.commit() if commits else db.rollback()
        values = self.sending.pop(db, {})
        self.sent |= values if commits else {}

    def submit(self):
        depends_on = [self.any_job() for _ in range(self.random.choice([0, 0, 1, 2]))]
        statement = "select submit('flow', %s::text, key => %s, depends_on => %s::bigint[])"
        args = json.dumps({"program": draw_program(self.random)})
        key = self.random.choice([None, None, None, "k", "l"])
        self.attempt(self.random.choice(self.operators), statement, args, key, depends_on)

    def send(self, job_id=None, db=None):
        job_id, db = (
            job_id or self.any_job("state = 'pending'"),
            db or self.random.choice(self.operators),
        )
        value = next(self.numbers)
        for _ in range(self.random.randint(1, 2)):
            statement = "select send(%s, 'value', %s::text, event_id => %s::text)"
            if self.attempt(db, statement, job_id, value, value) == "sent":
                (self.sent if db.autocommit else self.sending[db])[value] = job_id

    def repair(self, running=None):
        """A run's end would wait for ever on an open repair of it, so that one commits at once."""
        command = "cancel" if running else self.random.choice(["cancel", "retry", "retry"])
        job_id = running or self.any_job(f"(state = 'pending') = {command == 'cancel'}")
        db = self.operators[0] if running else self.random.choice(self.operators)
        self.attempt(db, f"select {command}(%s)", job_id)

    def advance(self, _=None):
        testing.advance(self.ledger, self.random.choice([30, 60]))

    def prune(self):
        self.check_signals()
        self.ledger.admin.prune(0, states=self.random.sample(["done", "failed", "cancelled"], 2))

    def work(self):
        try:
            testing.drain(self.ledger, raise_errors=False, max_runs=self.random.randint(1, 5))
        except LedgerError as error:
            assert "still due" in str(error)

    def stir(self, steps):
        actions = [
            self.submit,
            self.send,
            self.repair,
            self.advance,
            self.prune,
            self.work,
            self.finish,
        ]
        for action in self.random.choices(actions, [3, 5, 2, 2, 1, 6, 4], k=steps):
            action()
            if self.random.random() < 0.1:
                self.come_to_rest()

    def come_to_rest(self):
        for db in self.operators:
            self.finish(db)
        was_calm, self.is_calm = self.is_calm, True
        testing.drain(self.ledger, raise_errors=False)
        self.is_calm = was_calm
        self.check_no_wake_up_is_lost()

    def check_no_wake_up_is_lost(self):
        assert self.sql("select kind from outbox where kind <> 'start'") == []
        assert self.sql(WAITING_FOR_NOTHING) == []

    def check_signals(self):
        """What was sent is stored once, and read in no wait but the one that got it."""
        stored = self.sql("select value, job_id, read_by from signals")
        kept = {row.id for row in self.sql("select id from jobs")}
        assert sorted((row.value, row.job_id) for row in stored) == sorted(
            (value, job_id) for value, job_id in self.sent.items() if job_id in kept
        )
        got = {
            (answer, job_id, name)
            for (job_id, name), answers in self.answers.items()
            for answer in answers
            if name.endswith("receive") and isinstance(answer, int) and job_id in kept
        }
        assert got == {tuple(row) for row in stored if row.read_by}

    def settle_everything(self):
        self.is_calm = True
        for _ in range(100):
            self.come_to_rest()
            if not self.any_job("state = 'pending'"):
                return
            for row in self.sql("select id from jobs where waiting_on = 'signal value'"):
                self.send(row.id, self.operators[0])
            for row in self.sql("select remedy from faults where kind = 'deadlock'"):
                self.sql(row.remedy)
            testing.advance(self.ledger, 100)
        pytest.fail(f"jobs never settle: {self.sql('select id, waiting_on from jobs')}")


@pytest.mark.parametrize("seed", range(3))
def test_no_wake_up_is_lost_no_signal_read_twice_and_no_replay_differs(ledger, connect, sql, seed):
    world = World(seed, ledger, connect, sql)
    world.stir(200)
    assert miscounts(sql) == []
    world.settle_everything()
    world.check_signals()
    replayed = [answers for answers in world.answers.values() if len(answers) > 1]
    assert len(replayed) > 10
    assert [answers for answers in replayed if answers.count(answers[0]) < len(answers)] == []
