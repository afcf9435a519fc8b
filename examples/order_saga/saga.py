"""An order that reserves stock, takes a payment and books parcels, or undoes what it has done."""

from datetime import timedelta
from typing import Literal

import click
from pydantic import BaseModel
from sqlalchemy import text

from jobledger import Fail, JobCancelled, JobFailed, Ledger, Request, WaitTimeout, current_run

ledger = Ledger()


class Order(BaseModel):
    id: int
    items: list[str]
    card: str


class Abandoned(Exception):
    """The order cannot go on."""


def call_provider(action: str, subject: str) -> str:
    """Stands in for a payment provider and a carrier, which would get the idempotency key."""
    if subject in ("expired", "fireworks"):
        raise Fail(f"cannot {action} {subject}")
    return f"{subject}/{current_run().idempotency_key[:8]}"


@ledger.task
def charge(card: str) -> str:
    return call_provider("charge", card)


@ledger.task(max_attempts=20)
def refund(payment: str) -> None:
    call_provider("refund", payment)


@ledger.task
def book_parcel(item: str) -> str:
    return call_provider("book", item)


@ledger.task(max_attempts=20)
def void_parcel(parcel: str) -> None:
    call_provider("void", parcel)


def reserve(items: list[str]) -> bool:
    """Takes all of the items or none."""
    db = current_run().db
    with db.begin_nested() as savepoint:
        for item in sorted(items):
            take = "update stock set units = units - 1 where item = :item and units > 0 returning 1"
            if not db.scalar(text(take), {"item": item}):
                savepoint.rollback()
                return False
    return True


@ledger.task(max_attempts=20)
def restock(items: list[str]) -> None:
    for item in sorted(items):
        put_back = text("update stock set units = units + 1 where item = :item")
        current_run().db.execute(put_back, {"item": item})


@ledger.task
def fulfil(order: Order) -> str:
    run = current_run()
    # Each run builds this again, from what the steps and waits have recorded.
    undo: list[Request[None]] = []
    try:
        if not run.step("reserve", reserve, order.items):
            raise Abandoned("out of stock")
        undo.append(restock.request(order.items))

        payment = run.call("charge", charge.request(order.card))
        undo.append(refund.request(payment))

        bookings = [book_parcel.request(item) for item in order.items]
        parcels = run.gather("parcels", bookings, return_exceptions=True)
        undo += [void_parcel.request(parcel) for parcel in parcels if isinstance(parcel, str)]
        for parcel in parcels:
            if isinstance(parcel, Exception):
                raise parcel

        news = Literal["collected", "withdrawn"]
        if run.receive("news", timeout=timedelta(days=3), returns=news) == "withdrawn":
            raise Abandoned("the customer withdrew it")
    except (Abandoned, JobFailed, JobCancelled, WaitTimeout) as error:
        for number, request in enumerate(reversed(undo)):
            run.call(f"undo {number}", request)
        return f"undone: {error}"
    return "shipped"


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("order_id", type=int)
@click.argument("card")
@click.argument("items", nargs=-1, required=True)
def place(order_id: int, card: str, items: tuple[str, ...]) -> None:
    order = Order(id=order_id, items=list(items), card=card)
    print(fulfil.using(event_id=f"order:{order_id}").submit(order).id)


@main.command()
@click.argument("order_id", type=int)
@click.argument("news", type=click.Choice(["collected", "withdrawn"]))
def tell(order_id: int, news: str) -> None:
    """What a webhook would do. It may come early, or twice."""
    print(fulfil.find(event_id=f"order:{order_id}").send("news", news, event_id=news))


if __name__ == "__main__":
    main()
