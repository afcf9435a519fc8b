"""Kafka brokers for the tests: librdkafka's mock cluster on loopback, or a real one."""

import ctypes
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from confluent_kafka import Consumer, TopicPartition, cimpl
from confluent_kafka.admin import AdminClient, NewTopic

from tests.waiting import wait_until

BROKERS, PARTITIONS = (1, 2, 3), 3
PRODUCE_REQUEST = 0


class Cluster:
    servers: str

    def read(self, topic):
        """Every record, in each partition's order."""
        settings = {"bootstrap.servers": self.servers, "group.id": topic, "fetch.wait.max.ms": 10}
        consumer = Consumer(settings | {"enable.partition.eof": True, "enable.auto.commit": False})
        # A logical offset would be looked up, half a second later.
        consumer.assign([TopicPartition(topic, n, 0) for n in range(PARTITIONS)])
        records, ended = [], set()

        def read_more():
            for record in consumer.consume(1000, timeout=0.02):
                if record.error() is None:
                    records.append(record)
                elif record.error().name() == "_PARTITION_EOF":
                    ended.add(record.partition())
            return len(ended) == PARTITIONS

        try:
            wait_until(read_more)
        finally:
            consumer.close()
        return records


class RealCluster(Cluster):
    def __init__(self, servers):
        self.servers, self._topics = servers, []
        self._admin = AdminClient({"bootstrap.servers": servers})

    def create(self, topic):
        self._admin.create_topics([NewTopic(topic, PARTITIONS)])[topic].result(30)
        self._topics.append(topic)

    def close(self):
        for topic in self._topics:
            self._admin.delete_topics([topic])[topic].result(30)


class MockCluster(Cluster):
    """The Python client does not wrap `rdkafka_mock.h`, so this calls the library that it links."""

    def __init__(self):
        self._library = ctypes.CDLL(cimpl.__file__)
        config = c_void_p(self._call("conf_new", returns=c_void_p))
        self._call("conf_set", config, b"log_level", b"0", None, c_size_t(0))
        error = ctypes.create_string_buffer(512)
        self._owner = c_void_p(self._call("new", 0, config, error, c_size_t(512), returns=c_void_p))
        self._cluster = c_void_p(
            self._call("mock_cluster_new", self._owner, len(BROKERS), returns=c_void_p)
        )
        self.servers = self._mock("cluster_bootstraps", returns=c_char_p).decode()

    def _call(self, name, *arguments, returns=c_int):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = returns
        return function(*arguments)

    def _mock(self, name, *arguments, returns=c_int):
        answer = self._call(f"mock_{name}", self._cluster, *arguments, returns=returns)
        assert returns is not c_int or answer == 0, (name, answer)
        return answer

    def create(self, topic):
        self._mock("topic_create", topic.encode(), PARTITIONS, len(BROKERS))

    def lead(self, topic, broker):
        for partition in range(PARTITIONS):
            self._mock("partition_set_leader", topic.encode(), partition, broker)

    @contextmanager
    def down(self, *brokers):
        for broker in brokers:
            self._mock("broker_set_down", broker)
        try:
            yield
        finally:
            for broker in brokers:
                self._mock("broker_set_up", broker)

    def refuse_writes(self, *errors):
        """Answer the next writes with these error codes."""
        codes = (c_int * len(errors))(*errors)
        count = c_size_t(len(errors))
        self._mock("push_request_errors_array", PRODUCE_REQUEST, count, codes, returns=None)

    def close(self):
        self._mock("cluster_destroy", returns=None)
        self._call("destroy", self._owner, returns=None)
