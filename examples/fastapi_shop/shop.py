"""A FastAPI shop with async SQLAlchemy, which runs its own jobs.

pip install fastapi uvicorn asyncpg
DATABASE_URL=postgresql+asyncpg://localhost/shop uvicorn shop:app
curl localhost:8000/orders --json '{"item": "tea"}'
curl localhost:8000/orders/1
"""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from jobledger import Ledger, current_run

engine = create_async_engine(os.environ["DATABASE_URL"])
sessions = async_sessionmaker(engine, expire_on_commit=False)
# A submit that forgets its transaction is then an error.
ledger = Ledger(engine, require_tx=True)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    state: Mapped[str] = mapped_column(default="placed")


@ledger.task
async def ship(order_id: int) -> None:
    order = await current_run().async_db.get_one(Order, order_id)
    order.state = "shipped"


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await ledger.amigrate()
    async with ledger.relay() as app.state.relay:
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=201)
async def place_order(item: Annotated[str, Body(embed=True)]):
    # The order and its job commit together, before the answer is sent.
    async with sessions.begin() as db:
        db.add(order := Order(item=item))
        await db.flush()
        job = await ship.using(tx=db).asubmit(order.id)
    return {"id": order.id, "job": job.id}


@app.get("/orders/{order_id}")
async def show_order(order_id: int):
    async with sessions() as db:
        if (order := await db.get(Order, order_id)) is None:
            raise HTTPException(404)
    return {"item": order.item, "state": order.state}


@app.get("/health")
async def health():
    if not app.state.relay.healthy:
        raise HTTPException(503)
