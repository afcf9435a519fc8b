"""The Celery app that CeleryWorker runs. It writes to the worker's own folder."""

import json
from pathlib import Path

from celery import Celery, signals

app = Celery()
app.conf.update(task_acks_late=True, worker_enable_remote_control=False)


@app.task(name="record", bind=True)
def record(self, *args, **kwargs):
    call = {
        "id": self.request.id,
        "topic": self.request.get("jobledger_topic"),
        "key": self.request.get("jobledger_key"),
        "args": args,
        "kwargs": kwargs,
    }
    with open("calls.jsonl", "a") as calls:
        calls.write(json.dumps(call) + "\n")
    return "recorded"


@signals.worker_ready.connect
def announce(**_):
    Path("ready").touch()
