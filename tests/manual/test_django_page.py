"""Builds the project of docs/guides/django.md, as its reader would, and runs its test."""

import os
import subprocess
import sys

from sqlalchemy import make_url

from tests.manual.pages import DOCS, blocks


def test_the_page_s_project_passes_its_test(new_database, tmp_path):
    url = make_url(new_database())
    environment = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return ran.stderr

    def append(name, code):
        with (tmp_path / name).open("a") as file:
            file.write(code)

    python("-m", "django", "startproject", "mysite", ".")
    python("-m", "django", "startapp", "shop")
    for block in blocks(DOCS / "guides/django.md"):
        if block.language == "python":
            append(block.code.split()[1], block.code)
    place = {
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password,
        "HOST": url.host or url.query["host"],
        "PORT": url.port or url.query.get("port"),
        # Tables straight from the models, which is quicker than migrations.
        "TEST": {"MIGRATE": False},
    }
    append("mysite/settings.py", f"DATABASES['default'] |= {place!r}\n")
    assert "Ran 1 test" in python("manage.py", "test")
