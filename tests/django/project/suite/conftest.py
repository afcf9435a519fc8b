"""Tests that run inside the project, under pytest-django. test_project.py starts them."""

import itertools

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, connections

from jobledger.django import ledger
from tests.django.project.notes.models import Note

_numbers = itertools.count()


@pytest.fixture
def commits(django_db_setup, django_db_blocker):
    """Real commits, without the time that `transactional_db` takes to flush."""
    with django_db_blocker.unblock():
        yield
        Note.objects.all().delete()
        for job in ledger.admin.jobs(state="pending"):
            ledger.job(job.id).cancel()
        connections.close_all()


@pytest.fixture(params=["commits", "db"])
def either(request):
    """Real commits, and then the test's transaction: handlers must behave alike in both."""
    request.getfixturevalue(request.param)


@pytest.fixture
def task():
    def task(function=None, **options):
        declare = ledger.task(name=f"task{next(_numbers)}", **{"max_attempts": 1} | options)
        return declare(function) if function else declare

    return task


def as_async(function):
    async def handler():
        return await sync_to_async(function)()

    return handler


@pytest.fixture(params=["def", "async def"])
def handler(request, task):
    """Submits a job that calls the function: as its handler, or from an async one."""

    def handler(function, **options):
        return task(function if request.param == "def" else as_async(function), **options).submit()

    return handler


@pytest.fixture
def notes():
    return lambda: sorted(Note.objects.values_list("text", flat=True))


@pytest.fixture
def sql():
    def sql(statement, *params):
        with connection.cursor() as cursor:
            cursor.execute(statement, params or None)
            return cursor.fetchall() if cursor.description is not None else None

    return sql
