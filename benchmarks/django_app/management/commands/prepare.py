"""Makes the tables and one contestant's backlog. The bare loops do their work here."""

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
                with transaction.atomic():
                    tasks.write(**row)
        elif contestant == "marking_loop":
            cursor = connection.cursor()
            cursor.execute("create table job (id integer primary key, done boolean)")
            cursor.execute("insert into job select generate_series(0, %s)", [count])
            for row in rows:
                with transaction.atomic():
                    tasks.write(**row)
                    cursor.execute("update job set done = true where id = %s", [row["n"]])
        elif contestant == "procrastinate":
            tasks.peers.batch_defer(*rows)
            connection.cursor().execute("analyze procrastinate_jobs")
        elif contestant == "enqueued":
            with transaction.atomic():
                for row in rows:
                    tasks.enqueued.enqueue(**row)
        else:
            tasks.ledger.submit_many(getattr(tasks, contestant).request(**row) for row in rows)
