"""A resume after the application has changed."""

from dataclasses import dataclass, field
from typing import Literal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field
from pydantic.dataclasses import dataclass as pydantic_dataclass

from jobledger import InvalidRequest, Ledger

AS_IF_OLD = "update _batch set is_old = true, lacks_log = true, logged = 0; delete from _batch_log"


class Before(BaseModel):
    id: int
    limit: int = 1
    token: UUID = Field(default_factory=uuid4, alias="Token")
    tags: list[str] = Field(default_factory=list)


class After(Before):
    limit: int = 2
    note: str | None = None
    languages: list[str] = Field(default_factory=lambda: ["en"])


@dataclass
class PlainBefore:
    id: int


@dataclass
class PlainAfter:
    id: int
    note: str = "none"
    tags: list[str] = field(default_factory=list)


@pydantic_dataclass
class CheckedAfter:
    id: int
    note: str = Field("none")
    tags: list[str] = Field(default_factory=list)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.fixture
def deploy(ledger, postgres_url, tune):
    """Gives the batch, and a way to make the request for a number, as one release has them."""
    tune(batch_chunk=7)
    opened = []

    def deploy(row, shape, **options):
        opened.append(app := Ledger(postgres_url, ledger.schema))

        def nested(rows: dict[str, list[row]]): ...

        def bulk(rows: list[row]): ...

        if shape == "bulk":
            task = app.bulk_task(name="t", **options)(bulk)
            return app.batch("b"), lambda n: task.request(row(id=n))
        task = app.task(name="t", **options)(nested) if shape == "nested" else app.ref("t")
        return app.batch("b"), lambda n: task.request(rows={"a": [row(id=n)]})

    yield deploy
    for app in opened:
        app.close()


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        *((shape, (Before, After)) for shape in ("nested", "bulk", "by name")),
        ("nested", (PlainBefore, PlainAfter)),
        ("bulk", (PlainBefore, CheckedAfter)),
    ],
)
def test_new_options_and_optional_fields_double_nothing(deploy, shape, rows):
    batch, request = deploy(rows[0], shape)
    assert batch.add(map(request, range(30))) == 30
    batch, request = deploy(rows[1], shape, queue="moved", priority=3, expires=60)
    assert batch.add(map(request, range(50))) == 20
    batch.seal(request(0))
    batch, request = deploy(rows[0], shape)
    assert batch.add(map(request, reversed(range(50)))) == 0
    batch.seal(request(0))
    assert batch.snapshot().total == 50


def test_what_differs_only_in_a_tag_or_a_filled_default_is_new(ledger):
    @ledger.task
    def t(value: Cat | Dog | Before): ...

    filled = Before(id=1)
    filled.tags.append("a")
    values = Cat(), Dog(), Before(id=1), filled, Before(id=1, limit=5)
    assert [ledger.batch("b").add([t.request(value)]) for value in values] == [1] * 5


def test_mended_arguments_do_not_bring_the_row_back(ledger):
    batch, request = ledger.batch("b"), ledger.ref("t").request(n="wrong")
    batch.add([request])
    job = ledger.job(next(batch.outcomes()).job_id)
    job.cancel()
    assert ledger.admin.retry_job(job.id, args={"n": 1}) == "retried"
    assert batch.add([request]) == 0


def test_a_call_may_leave_a_long_log_anywhere(ledger):
    batch, request = ledger.batch("b"), ledger.ref("t").request
    numbers = [n // 2 for n in range(5200)]
    batch.add(request(n=n) for n in numbers)
    assert batch.add(request(n=n) for n in [*numbers[:5101], -1, 0, *numbers[5101:]]) == 2


def test_a_dataclass_must_say_whether_a_generated_field_counts(deploy):
    @dataclass
    class Unclear:
        id: int
        token: UUID = field(default_factory=uuid4)

    @dataclass
    class Clear:
        id: int
        token: UUID = field(default_factory=uuid4, compare=False)
        note: str = field(default_factory=str)

    batch, request = deploy(Unclear, "nested")
    with pytest.raises(InvalidRequest, match=r"Unclear\.token .*compare=False"):
        batch.add([request(0)])
    batch, request = deploy(Clear, "nested")
    assert [batch.add(map(request, range(n))) for n in (30, 50)] == [30, 20]


def test_a_batch_of_0_1_0_resumes_after_its_model_has_gained_a_field(ledger, deploy, sql):
    class Old(BaseModel):
        id: int
        limit: int = 1
        token: UUID = Field(default_factory=uuid4)

    class New(Old):
        note: str = "none"
        nonce: UUID = Field(default_factory=uuid4)

    batch, request = deploy(Old, "nested")
    batch.add(map(request, range(30)))
    sql(AS_IF_OLD)
    mended = ledger.job(next(batch.outcomes()).job_id)
    mended.cancel()
    ledger.admin.retry_job(mended.id, args={"rows": {}})
    batch, request = deploy(New, "nested", queue="moved")
    assert batch.add(map(request, range(50))) == 20
    batch.seal()
    with pytest.raises(InvalidRequest, match="only the work that it lacks"):
        batch.add(map(request, range(51)))


class Small(BaseModel):
    id: int
    limit: int = 1


class Large(Small):
    limit: int = 2


@pytest.mark.parametrize("shape", ["nested", "bulk", "by name"])
def test_a_changed_default_doubles_nothing_in_a_batch_of_0_1_0(deploy, sql, shape):
    batch, old_request = deploy(Small, shape)
    batch.add(map(old_request, range(10)))
    sql(AS_IF_OLD)
    changed, request = deploy(Large, shape)
    with pytest.raises(InvalidRequest, match="pass the old value of any default"):
        changed.add(map(request, range(20)))
    assert batch.add(map(old_request, range(15))) == 5
    # The batch now has its log. A declared task leaves any default out of that.
    if shape == "by name":
        with pytest.raises(InvalidRequest, match="pass the old value of any default"):
            changed.add(map(request, range(20)))
    else:
        assert changed.add(map(request, range(20))) == 5


def test_a_batch_of_0_1_0_resumes_when_given_the_old_default(ledger, deploy, sql):
    batch, request = deploy(Small, "bulk")
    batch.add(map(request, range(10)))
    sql(AS_IF_OLD)

    @ledger.bulk_task
    def t(rows: list[Large]): ...

    assert ledger.batch("b").add(t.request(Large(id=n, limit=1)) for n in range(15)) == 5
