"""The dashboard's part of the suite `incident`, through a real server."""

import html
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import parse_qsl, urlsplit

from benchmarks import bench
from benchmarks.shells import server
from benchmarks.workload import SCHEMA
from jobledger import Ledger

FAILURES = 20_000
PAGES = """
/ /?span=24h /?queue=quiet /errors /tasks /tasks?span=7d /tasks/timings?name=task_7
/tasks/timings?name=task_7&span=7d /jobs /jobs?task=pending_only /jobs?has=customer%3D-1 /jobs/100
/jobs/10300000 /jobs/100/runs /find?q=pending_only /faults /batches /batches/1 /groups /keys
/schedules /relays /audit /submit /repairs/mend/100 /repairs/many/retry?task=task_7
/repairs/many/cancel?task=task_7"""


def links_in(page: bytes, start: str) -> list[str]:
    return [
        html.unescape(it) for it in re.findall(f'(?:href|action)="({start}.*?)"', page.decode())
    ]


def median_ms(ask: Callable[[], object], pause: float = 0) -> float:
    times = []
    for _ in range(5):
        times.append(1000 / bench.rate(1, ask))
        time.sleep(pause)
    return statistics.median(times)


def time_pages() -> None:
    """Every page, and then one link of each kind from their counts."""
    links = {}
    with server() as request:
        for path in PAGES.split():
            for link in links_in(request(path), r"/jobs\?") if "has=" not in path else ():
                query = dict(parse_qsl(urlsplit(link).query))
                if "after" not in query and "has" not in query:
                    links[*query, query.get("state"), query.get("queue")] = link
            bench.report(f"GET {path}", median_ms(partial(request, path)), "ms")
        for action in ("retry", "cancel"):
            ask = partial(request, f"/repairs/many/{action}?task=task_7", until=b"Listing")
            # The pause lets the server notice that the page was left, and stop its listing.
            bench.report(f"the count in the preview of a {action}", median_ms(ask, pause=1), "ms")
        times = {}
        for link in links.values():
            if b"No match so far" in request(link):
                raise RuntimeError(f"{link} has an empty page")
            times[link] = median_ms(partial(request, link))
    bench.report(f"{len(times)} links from counts: median", statistics.median(times.values()), "ms")
    for link in sorted(times, key=times.__getitem__)[-5:]:
        bench.report(f"  {link}", times[link], "ms")


def time_failures() -> None:
    bench.reset()
    failing = Ledger(bench.url(), SCHEMA)

    @failing.task(backoff=600)
    async def charge(order: int) -> None:
        raise (KeyError, OSError, ValueError)[order % 3](f"order {order}")

    failing.submit_many(charge.request(order) for order in range(FAILURES))
    with server() as request:
        with failing.relay():
            began = time.perf_counter()
            bench.until(lambda: f'id="retrying">{FAILURES:,}<'.encode() in request("/"))
            bench.report(
                "20,000 jobs fail and show on the overview", time.perf_counter() - began, "s"
            )
        first, _, _ = links_in(request("/"), "/repairs/many/retry")
        (confirm,) = links_in(preview := request(first), "/repairs/many/retry")
        (listed,) = re.findall(r'name="listed" value="(.+?)"', preview.decode())
        confirm += f"&listed={listed}"
        bench.report("  retrying one cause", 1 / bench.rate(1, partial(request, confirm, {})), "s")
    if (left := failing.admin.error_counts()["causes"]) != 2:
        raise RuntimeError(f"{left} causes are left")
