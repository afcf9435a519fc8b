"""examples/order_saga, in a test's transaction."""

from datetime import timedelta

import psycopg
import pytest

from jobledger import Fail
from jobledger.testing import advance, drain, inside
from tests.fixtures.relays import ROOT


@pytest.fixture
def saga(load_example, postgres_url):
    saga = load_example("order_saga/saga.py", postgres_url)
    with psycopg.connect(postgres_url) as tx, inside(saga.ledger, tx):
        tx.execute(f"set search_path = {saga.ledger.schema}")
        tx.execute((ROOT / "examples/order_saga/schema.sql").read_text())
        saga.taken = lambda: tx.execute("select sum(10 - units) from stock").fetchone()[0]
        saga.command = lambda words: saga.main(words.split(), standalone_mode=False)
        yield saga
        tx.rollback()


def work(saga):
    """The children that have run."""
    runs = drain(saga.ledger, raise_errors=False)
    return " ".join(ran.task for ran in runs if ran.task != "fulfil")


def result(saga):
    return saga.fulfil.find(event_id="order:1").result(0)


def test_an_order_ships_though_its_webhook_comes_early_and_twice(saga):
    for words in ["place 1 visa book lamp", "tell 1 collected"] * 2:
        saga.command(words)
    assert work(saga) == "charge book_parcel book_parcel"
    assert (result(saga), saga.taken()) == ("shipped", 2)


@pytest.mark.parametrize(
    ("order", "children", "reason"),
    [
        ("visa book sofa", "", "out of stock"),
        ("expired book", "charge restock", "cannot charge expired"),
        (
            "visa book fireworks",
            "charge book_parcel book_parcel void_parcel refund restock",
            "cannot book fireworks",
        ),
    ],
)
def test_a_failure_undoes_just_what_was_done(saga, order, children, reason):
    saga.command(f"place 1 {order}")
    assert (work(saga), saga.taken()) == (children, 0)
    assert reason in result(saga)


def test_after_three_days_it_is_undone_and_a_retry_finishes_that(saga, monkeypatch):
    def refuse_refunds(action, subject):
        if action == "refund":
            raise Fail("the provider is down")

    saga.command("place 1 visa book")
    assert (work(saga), saga.taken()) == ("charge book_parcel", 1)
    advance(saga.ledger, timedelta(days=3))
    with monkeypatch.context() as patch:
        patch.setattr(saga, "call_provider", refuse_refunds)
        assert work(saga) == "void_parcel refund"
    assert saga.fulfil.find(event_id="order:1").retry() == "retried"
    assert (work(saga), saga.taken()) == ("refund restock", 0)
    assert "did not come in time" in result(saga)
