"""Makes the tables and one contestant's backlog. The bare loop does its work here."""

from django.core.management import BaseCommand, call_command
from django.db import connection, transaction

from benchmarks.django_app import tasks

TEXT = "x" * 80


class Command(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("contestant")
        parser.add_argument("count", type=int)

    def handle(self, contestant, count, **_):
        call_command("migrate", run_syncdb=True)
        rows = [{"n": n, "text": TEXT} for n in range(count)]
        if contestant == "loop":
            for row in rows:
                tasks.write_and_commit(**row)
        elif contestant == "procrastinate":
            tasks.peers.batch_defer(*rows)
            connection.cursor().execute("analyze procrastinate_jobs")
        elif contestant == "enqueued":
            with transaction.atomic():
                for row in rows:
                    tasks.enqueued.enqueue(**row)
        else:
            tasks.ledger.submit_many(getattr(tasks, contestant).request(**row) for row in rows)
