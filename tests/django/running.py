import os
import subprocess
import sys
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict

ROOT = Path(__file__).parents[2]
_VARIABLES = {"host": "PGHOST", "port": "PGPORT", "user": "PGUSER", "password": "PGPASSWORD"}


class Project:
    """The project in this folder, on one database, in processes of its own."""

    def __init__(self, url):
        self.url, self._processes = url, []
        given = conninfo_to_dict(url)
        self.environment = os.environ | {
            **{
                variable: str(given[name]) for name, variable in _VARIABLES.items() if name in given
            },
            "PGDATABASE": given["dbname"],
            "DJANGO_SETTINGS_MODULE": "tests.django.project.settings",
        }

    def start(self, *words, module="django", cwd=ROOT, **options):
        command = [sys.executable, "-m", module, *map(str, words)]
        self._processes.append(subprocess.Popen(command, env=self.environment, cwd=cwd, **options))
        return self._processes[-1]

    def run(self, *words, exits=0, **options):
        """Returns all that it printed."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self.start(*words, **pipes, **options)
        output, _ = process.communicate(timeout=110)
        assert process.returncode == exits, output
        return output

    def sql(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description is not None else None

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
