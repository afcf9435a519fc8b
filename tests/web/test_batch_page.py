from jobledger import Fail
from tests.web.serving import BEARER


def test_it_shows_progress_causes_and_a_final_job_that_failed(client, ledger):
    @ledger.task
    def check(n: int):
        if n:
            raise Fail(f"<b>order {n} is wrong")

    batch = ledger.batch("<i>orders")
    batch.add(map(check.request, range(4)))
    batch.seal(check.request(77))
    path = f"/batches/{batch.snapshot().id}"
    assert f'href="{path}"' in client.get("/batches", BEARER).text
    assert "Nothing has settled lately" in client.get(path, BEARER).text
    ledger.relay().run(until_idle=True)
    page = client.get(path, BEARER).text
    assert "4 of 4" in page and "<b>" not in page and "<i>" not in page
    assert "order # is wrong" in page and 'state=failed">3</a>' in page
    assert "order 77 is wrong" in page.partition('id="final"')[2]
    assert client.get("/batches/999", BEARER).status == 404
