import time

import pytest

from jobledger import JobCancelled
from tests.features.agents.clients import ROOT, Program, Server, client, server_sent
from tests.programs import require_program
from tests.waiting import wait_until


def test_the_node_agent_streams_stops_and_outlives_its_server(ledger, postgres_url, schema):
    node, folder = require_program("node"), ROOT / "examples/agent"
    serve = ("jobledger", "serve", "words:ledger")
    with (
        Server(postgres_url, schema, serve, folder) as server,
        Program(
            [node, "agent.mjs"], postgres_url, schema, folder, JOBLEDGER_API=server.api
        ) as agent,
    ):
        endless = ledger.ref("count_words").submit(text="on " * 9999, pause=0.02)
        words = [f"w{n}" for n in range(20)]
        job = ledger.job(
            server.submit("count_words", args={"text": " ".join(words), "pause": 0.02})
        )
        next(job.stream(timeout=20))
        server.kill()
        server.start()
        assert job.result(20) == len(words)
        assert [(chunk.generation, chunk.value) for chunk in job.stream()] == [
            (1, w) for w in words
        ]
        assert endless.cancel() == "stopping"
        with pytest.raises(JobCancelled):
            endless.result(20)
        broken = ledger.ref("count_words").submit(text=5)
        wait_until(lambda: broken.snapshot().failures)
        early = ledger.ref("count_words").submit(text="", not_before=time.time() + 600)
        wait_until(lambda: early.snapshot().waiting_on.startswith("backoff"))
        cut_short = ledger.ref("count_words").submit(text="on " * 9999, pause=0.02)
        wait_until(lambda: cut_short.snapshot().progress)
        agent.process.terminate()
        assert agent.process.wait(20) == 0
        for each, outcome in ((early, "snoozed"), (cut_short, "stopped")):
            detail = ledger.admin.job(each.id)
            assert (detail.runs[0].outcome, detail.job.failures, detail.job.crashes) == (
                outcome,
                0,
                0,
            )
        assert [step.name for step in detail.steps] == ["split"]


def test_a_new_chat_message_replaces_the_running_reply(ledger, postgres_url, schema):
    with (
        Server(postgres_url, schema, ("uvicorn", "chat:app"), ROOT / "examples/chat") as server,
        client(server.root) as http,
    ):
        with http.stream("POST", "/chats/7", json={"id": "a", "text": "on " * 3000}) as first:
            story = server_sent(first)
            assert next(story)["data"]["token"] == "You "
            correction = {"id": "b", "text": "be brief"}
            *tokens, end = server_sent(http.post("/chats/7", json=correction))
            assert list(story)[-1]["data"] == {"state": "cancelled"}
        assert "".join(token["data"]["token"] for token in tokens) == "You said: be brief "
        assert end["data"] == {"state": "done"}
        again = http.post("/chats/7", json=correction, headers={"last-event-id": tokens[1]["id"]})
        assert list(server_sent(again)) == [*tokens[2:], end]
