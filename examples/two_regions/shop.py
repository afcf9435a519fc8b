"""A shop whose customers' rows stay in their region's database. Each database has a ledger."""

import os

import click
from sqlalchemy import create_engine, text

from jobledger import Ledger, current_run

ENGINES = {
    "eu": create_engine(os.environ["EU_DATABASE_URL"]),
    "us": create_engine(os.environ["US_DATABASE_URL"]),
}
TABLES = """
create table orders (id bigint primary key, customer text not null, cents integer not null);
create table invoices (order_id bigint not null references orders);
create table credits (customer text not null, cents integer not null)"""

# It holds the declarations. In a handler it means the database of the running job.
ledger = Ledger()
LEDGERS = {region: ledger.on(engine) for region, engine in ENGINES.items()}
eu, us = LEDGERS["eu"], LEDGERS["us"]


def region_of(customer: str) -> str:
    return "eu" if customer.endswith((".de", ".fr")) else "us"


@ledger.task
def invoice(order_id: int, referrer: str | None) -> None:
    db = current_run().db
    db.execute(text("insert into invoices values (:id)"), {"id": order_id})
    if referrer:
        # This commits with the invoice, in the same database.
        send_credit.submit(referrer, 500)


@ledger.task(max_attempts=100)
def send_credit(customer: str, cents: int) -> None:
    """No transaction spans two databases. If this runs twice, the event ID drops the repeat."""
    there, event_id = LEDGERS[region_of(customer)], current_run().idempotency_key
    credit.using(ledger=there, tx=None, event_id=event_id).submit(customer, cents)


@ledger.task
def credit(customer: str, cents: int) -> None:
    insert = text("insert into credits values (:customer, :cents)")
    current_run().db.execute(insert, {"customer": customer, "cents": cents})


@click.group()
def main() -> None:
    pass


@main.command()
def install() -> None:
    """Create the tables and the ledger in each database."""
    for region, engine in ENGINES.items():
        with engine.begin() as db:
            db.execute(text(TABLES))
        LEDGERS[region].migrate()


@main.command()
@click.argument("order_id", type=int)
@click.argument("customer")
@click.argument("cents", type=int)
@click.option("--referrer", help="The customer who gets a credit for it.")
def order(order_id: int, customer: str, cents: int, referrer: str | None) -> None:
    """Store an order and its job in one transaction, in the customer's region."""
    region = region_of(customer)
    with ENGINES[region].begin() as db:
        insert = text("insert into orders values (:id, :customer, :cents)")
        db.execute(insert, {"id": order_id, "customer": customer, "cents": cents})
        invoice.using(ledger=LEDGERS[region], tx=db).submit(order_id, referrer)


if __name__ == "__main__":
    main()
