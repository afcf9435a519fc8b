import html
import re

import pytest

from tests.web.serving import BEARER


@pytest.mark.parametrize("order", ["name", "soonest"])
def test_the_pages_hold_each_schedule_once_and_in_order(client, ledger, order):
    names = [f"{order} <{n:02}>&" for n in range(70)]
    for n, name in enumerate(names):
        cron = f"{(69 - n) // 3} 0 29 2 *"
        ledger.schedules.put(name, ledger.ref("t").request(word="hunter2"), cron=cron)
    ledger.schedules.pause(names[-1])
    first = client.get(f"/schedules?order={order}&prefix={order}+", BEARER).text
    second = client.get(html.unescape(re.search(r'rel="next" href="(.+?)"', first)[1]), BEARER).text
    seen = list(map(html.unescape, re.findall(rf">({order} &lt;.*?)<", first + second)))
    if order == "soonest":
        names = [*sorted(names[:-1], key=lambda name: (69 - names.index(name)) // 3), names[-1]]
    assert seen == names
    assert len(re.findall(r"29 Feb 00:\d\d", first)) == 150
    assert "hunter2" not in first and 'rel="next"' not in second
    for bad in (
        "after=x",
        f"after={10**25}+a",
        "after=1+%00",
        "prefix=%00",
        "order=x",
    ):
        assert client.get(f"/schedules?{bad}", BEARER).status == 400


def test_each_button_changes_its_schedule_once_if_clicked_twice(client, ledger, sql):
    ledger.schedules.put("mine &", ledger.ref("t").request(), cron="@yearly")
    for verb in (verbs := ("Pause", "Trigger", "Resume", "Delete")):
        page = client.get("/schedules?prefix=mine", BEARER).text
        confirm = client.get(html.unescape(re.search(f'href="(.+?)">{verb}', page)[1]), BEARER).text
        action = html.unescape(re.search(r'formaction="(.+?)"', confirm)[1])
        assert [client.post(action, BEARER).status for _ in range(2)] == [303, 303]
    done = sql("select action, who from audit where subject = 'mine &' order by id")
    assert done == [(f"{verb.lower()}_schedule", "dashboard") for verb in verbs]
