import pytest

from jobledger.delivery import Amqp, DeliveryError
from tests.delivery.sending import AWKWARD_JSON, AWKWARD_KEY, LARGEST_JSON, PUBLISHED_AT, message


def test_the_properties_of_a_message(sender, rabbit_server, name):
    rabbit_server.declare(name, f"{name}.*")
    sent = message(f"{name}.paid", AWKWARD_KEY, AWKWARD_JSON)
    sender.send(Amqp(rabbit_server.url), sent)
    [arrived] = rabbit_server.take(name)
    assert arrived.body == AWKWARD_JSON.encode()
    assert arrived.delivery_info["routing_key"] == sent.topic
    assert arrived.properties == {
        "message_id": sent.id,
        "type": sent.topic,
        "content_type": "application/json",
        "delivery_mode": 2,
        "timestamp": int(PUBLISHED_AT.timestamp()),
        "application_headers": {"jobledger-key": AWKWARD_KEY},
    }


def test_many_at_once_and_the_largest_straight_to_a_queue(sender, rabbit_server, name):
    rabbit_server.declare(name)
    sent = [message(json=LARGEST_JSON), *(message(json=str(n)) for n in range(200))]
    sender.send(Amqp(rabbit_server.url, "", routing_key=name), *sent)
    arrived = {each.message_id: each.body.decode() for each in rabbit_server.take(name)}
    assert arrived == {each.id: each.json for each in sent}


def test_only_the_unroutable_fail(sender, rabbit_server, name):
    rabbit_server.declare(name, name)
    sent = [message(topic) for topic in [name, "nowhere"] * 20]
    outcomes = sender.outcomes(Amqp(rabbit_server.url), *sent)
    assert outcomes[::2] == [None] * 20
    assert all("unroutable" in str(error) for error in outcomes[1::2])
    assert len(rabbit_server.take(name)) == 20


def test_one_unroutable_message_sent_twice_at_once_fails_twice(sender, rabbit_server):
    outcomes = sender.outcomes(Amqp(rabbit_server.url), *[message("nowhere")] * 2)
    assert [type(error) for error in outcomes] == [DeliveryError] * 2


def test_a_nack_is_a_failure(sender, rabbit_server, name):
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    rabbit_server.declare(name, name, arguments=full)
    assert "Nack" in str(sender.failure(Amqp(rabbit_server.url), message(name)))


@pytest.mark.parametrize("others", [0, 30])
def test_a_missing_exchange_fails_until_it_exists(sender, rabbit_server, name, others):
    destination = Amqp(rabbit_server.url, name)
    outcomes = sender.outcomes(destination, *(message() for _ in range(others + 1)))
    assert {type(error) for error in outcomes} == {DeliveryError}
    assert "no exchange" in str(outcomes[0])
    rabbit_server.declare(name)
    with rabbit_server.channel() as channel:
        channel.exchange_declare(name, "fanout")
        channel.queue_bind(name, name)
    sender.send(destination, message())
    assert len(rabbit_server.take(name)) == 1
