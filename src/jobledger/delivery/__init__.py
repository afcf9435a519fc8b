"""Where messages go. Each client library is imported only when its destination is built."""

from jobledger.delivery.amqp import Amqp
from jobledger.delivery.celery import Celery
from jobledger.delivery.destination import Destination, Message
from jobledger.delivery.kafka import Kafka
from jobledger.delivery.redis_stream import RedisStream
from jobledger.delivery.webhook import Webhook
from jobledger.errors import DeliveryError

__all__ = [
    "Amqp",
    "Celery",
    "DeliveryError",
    "Destination",
    "Kafka",
    "Message",
    "RedisStream",
    "Webhook",
]
