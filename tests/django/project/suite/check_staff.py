import asyncio
from types import SimpleNamespace

import pytest
from django.test import AsyncRequestFactory, RequestFactory

from jobledger.django import dashboard

ADMIN = SimpleNamespace(
    is_authenticated=True,
    is_active=True,
    is_staff=True,
    is_superuser=True,
    get_username=lambda: "ops",
)
PAGE = "repairs/many/cancel"


def leave_under_wsgi(response):
    assert any(b"<progress" in piece for piece in response)
    response.close()


def leave_under_asgi(response):
    async def read():
        async for piece in response:
            if b"<progress" in piece:
                asyncio.current_task().cancel()  # As Django does when the browser leaves.

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read())


@pytest.mark.usefixtures("commits")
@pytest.mark.parametrize(
    ("factory", "leave"),
    [(RequestFactory, leave_under_wsgi), (AsyncRequestFactory, leave_under_asgi)],
)
def test_a_long_count_shows_its_progress_and_can_be_left(factory, leave, monkeypatch):
    counts = []

    def count_slowly(admin, filters, work):
        counts.append(work)
        work.abandoned.wait(20)

    monkeypatch.setattr("jobledger.web.dashboard.bulk_repairs._list_jobs", count_slowly)
    request = factory().get(f"/jobs/{PAGE}", {"task": "plain"})
    request.user = ADMIN
    (route,), *_ = dashboard()
    response = route.callback(request, PAGE)
    assert "default-src 'none'" in response["Content-Security-Policy"]
    leave(response)
    assert counts[0].abandoned.is_set()
