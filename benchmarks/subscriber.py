"""The application of the message benchmarks: one subscription, chosen by the environment."""

import os

from benchmarks.workload import SCHEMA, say
from jobledger import Ledger
from jobledger.delivery import Amqp, Celery, Message, RedisStream, Webhook

url = os.environ["DESTINATION_URL"]
destination = {
    "Webhook": lambda: Webhook(url, secret="whsec_" + "A" * 32),
    "RedisStream": lambda: RedisStream(url, "orders"),
    "Amqp": lambda: Amqp(url),
    "Celery": lambda: Celery(url, "record"),
}[os.environ["DESTINATION"]]()

if "ANNOUNCE" in os.environ:
    send = destination.send

    async def send_and_announce(message: Message) -> None:
        await send(message)
        say("acknowledged")

    destination.send = send_and_announce

ledger = Ledger(schema=SCHEMA)
ledger.subscribe("partner", "order.*", destination)
