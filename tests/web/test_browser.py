"""The dashboard in Chromium, mounted under a prefix in another app."""

import json
import re
from urllib.parse import urlencode

import pytest
from selenium.webdriver import ActionChains, Keys

from jobledger import Fail, current_run
from jobledger.testing import drain
from tests.waiting import wait_until
from tests.web.browsing import Browser, hosting
from tests.web.serving import PAGES, PREFIX, serving
from tests.web.tls_proxy import tls_proxy

HOSTILE = "\"'></title></pre><img src=x onerror=window.hit=1><script>window.hit=1</script>{{7*7}}&"
TOO_WIDE = """return [...document.querySelectorAll("html, .panel")]
    .filter(part => part.scrollWidth > part.clientWidth).map(part => part.innerText.slice(0, 80))"""


@pytest.fixture(scope="module")
def base(postgres_url, served_schema):
    with hosting(postgres_url, served_schema) as base:
        yield base


@pytest.fixture
def browser(chromium, base):
    browser = Browser(chromium, base)
    browser.open("/")
    if browser.texts("[name=token]"):
        browser.sign_in()
    chromium.get_log("browser")
    return browser


@pytest.fixture
def phone(chromium):
    size = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    yield
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_link_survives_signing_in(browser, ledger):
    job = ledger.ref("linked").submit()
    browser.press("Sign out")
    browser.open("/jobs?task=linked")
    browser.sign_in()
    assert browser.chromium.current_url == f"{browser.base}/jobs?task=linked"
    assert browser.texts("td:first-child") == [str(job.id)]
    assert [cookie["path"] for cookie in browser.chromium.get_cookies()] == [PREFIX]


def test_hostile_text_stays_text_on_every_page_and_each_fits_a_phone(browser, phone, ledger, sql):
    @ledger.task(name=HOSTILE, queue=HOSTILE, on_failure="hold")
    def echo(text: str, fails: bool) -> str:
        current_run().step(HOSTILE, lambda: text)
        if fails:
            raise Fail(text)
        return text

    done = echo.using(event_id=HOSTILE).submit(HOSTILE, False)
    failed = echo.using(key=HOSTILE).submit(HOSTILE + "\x1b\u202e", True)
    ledger.batch(HOSTILE).add([echo.request(HOSTILE, False)])
    ledger.schedules.put(HOSTILE, echo.request(HOSTILE, False), cron="0 0 1 1 *")
    echo.using(group=HOSTILE, delay=600).submit(HOSTILE, False)
    with ledger.relay():
        done.result(20)
        wait_until(lambda: failed.snapshot().state == "failed")
        sql("select pause(%s, %s, %s)", HOSTILE, HOSTILE, HOSTILE)
        named = urlencode(dict.fromkeys(("name", "task", "group"), HOSTILE))
        for path in [
            *PAGES,
            *(f"{page}?{named}" for page in ("/tasks/timings", "/repairs/many/cancel")),
            *(f"/repairs/mend/{failed.id}", f"/jobs/{done.id}/steps", f"/jobs/{failed.id}"),
        ]:
            browser.open(path)
            assert HOSTILE in browser.texts("main")[0], path
            assert browser.texts("main img, main script, [onerror]") == [], path
            assert browser.chromium.execute_script(TOO_WIDE) == [], path
    assert "\\x1b\\u202e" in browser.texts("#error")[0]

    with browser.leaving():
        browser.type("q", HOSTILE + Keys.ENTER)
    assert len(browser.texts(".match")) == 5
    browser.press("Jobs with that key")
    assert browser.texts("td:first-child") == [str(failed.id)]
    assert browser.chromium.find_element("name", "key").get_attribute("value") == HOSTILE
    browser.open(f"/jobs/{done.id}")
    assert json.loads(browser.texts("#result")[0]) == HOSTILE
    # A blocked script or style, or a file that is missing, would have been logged.
    assert browser.chromium.get_log("browser") == []


def test_a_fault_is_repaired_with_its_button(browser, ledger, sql):
    @ledger.task(on_failure="hold")
    def post(amount: int) -> int:
        if amount < 0:
            raise Fail("negative")
        return amount

    # A form field would turn this line break into two characters.
    key = "account\n7 & 8"
    first, second = (post.using(key=key).submit(amount) for amount in (-1, 5))
    with ledger.relay():
        wait_until(lambda: first.snapshot().state == "failed")
        browser.open("/faults")
        fault = f"//article[.//a[.='{first.id}']]"
        why = browser.chromium.find_element("xpath", f"{fault}//input[@name='why']")
        why.send_keys("refunded" + Keys.ENTER)
        browser.press("Release key", within=fault)
        assert second.result(20) == 5
    assert browser.texts("#notice") == ["Key account 7 & 8: released."]
    assert browser.chromium.find_elements("xpath", fault) == []
    assert sql(
        "select action, who, why from audit where subject = %s or job_id = %s", key, first.id
    ) == [("release_key", "night shift (dashboard)", "refunded")]


def test_the_timeline_tells_a_jobs_story(browser, ledger):
    errors = [ValueError("first"), ValueError("second")]

    @ledger.task(max_attempts=2, backoff=0.01)
    def flaky() -> None:
        if errors:
            raise errors.pop(0)

    job = flaky.submit()
    with ledger.relay():
        wait_until(lambda: job.snapshot().state == "failed")
        with browser.leaving():
            browser.type("q", f"{job.id}{Keys.ENTER}")
        browser.press("Retry job")
        job.result(20)
    browser.open(f"/jobs/{job.id}")
    assert " ".join(browser.texts(".timeline b")) == (
        "Accepted Run 1 started Run 1 ended: failed Run 2 started Run 2 ended: failed "
        "Retry Run 3 started Run 3 ended: done Done"
    )
    assert browser.texts("summary") == ["ValueError: first", "ValueError: second"]


def test_search_pages_through_every_match(browser, ledger):
    ids = [ledger.ref("paged").submit().id for _ in range(60)]
    ledger.ref("other").submit()
    browser.press("Jobs")
    browser.type("task", "paged")
    browser.press("Search")
    seen = browser.texts("td:first-child")
    browser.press("Older jobs")
    assert seen + browser.texts("td:first-child") == [str(id_) for id_ in reversed(ids)]


def test_a_queue_is_paused_after_a_confirmation(browser, ledger, sql):
    ledger.ref("encode").using(queue="video").submit()
    browser.open("/?queue=video")
    browser.press("Pause…")
    assert sql("select paused from queues where name = 'video'") == [(False,)]
    browser.press("Pause")
    assert sql("select paused from queues where name = 'video'") == [(True,)]
    assert browser.chromium.current_url == f"{browser.base}/?queue=video"
    assert browser.texts("td .badge") == ["paused"]


def test_a_page_refreshes_itself_and_says_when_it_cannot(chromium, postgres_url, ledger):
    with hosting(postgres_url, ledger.schema) as base:
        browser = Browser(chromium, base)
        browser.open("/?queue=fresh")
        browser.sign_in()
        assert browser.texts("#pending") == ["0"]
        ledger.ref("task").using(queue="fresh").submit()
        browser.refresh_in_place()
        assert browser.texts("#pending, #stale:not([hidden]), #freshness") == ["1", "Live"]
    browser.refresh_in_place()
    assert browser.texts("#stale:not([hidden])") and "s old" in browser.texts("#freshness")[0]


def test_a_refresh_disturbs_nothing(browser, ledger):
    first = ledger.ref("steady").submit()
    browser.open("/jobs?task=steady")
    browser.type("state", "failed")
    browser.tab_to(str(first.id))
    second = ledger.ref("steady").submit()
    browser.refresh_in_place()
    assert browser.texts("td:first-child") == [str(second.id), str(first.id)]
    assert (browser.focused(), browser.texts("option:checked")) == (str(first.id), ["failed"])

    browser.chromium.find_element("id", "tick-all").click()
    ledger.ref("steady").submit()
    browser.refresh_in_place()
    assert len(browser.texts("tr:has(:checked)")) == len(browser.texts("tbody tr")) == 2
    assert browser.texts("#freshness")[0].startswith("Held while you work")
    browser.press("Cancel ticked…")
    browser.press("Cancel 2 jobs")
    assert browser.texts("td .badge") == ["pending", "cancelled", "cancelled"]


def test_two_operators_and_a_double_click_skip_no_unseen_job(browser, ledger, broken, sql):
    jobs = [broken.using(key="disputed").submit() for _ in range(4)]
    fault = "//article[.//a[.='disputed']]"

    def holder():
        drain(ledger, raise_errors=False)
        return sql("select job_id from owners where key = 'disputed'")[0][0]

    assert holder() == jobs[0].id
    browser.open("/faults")
    browser.press_in_place("Freeze")
    with browser.another_operator("day shift") as other:
        other.open("/faults")
        other.press("Release key", within=fault)
    assert holder() == jobs[1].id
    browser.press("Release key", within=fault)
    assert "has changed since you saw it" in browser.texts("#notice")[0]
    assert holder() == jobs[1].id

    button = f"{fault}//button[.='Release key']"
    with browser.leaving():
        ActionChains(browser.chromium).double_click(browser.find(button)).perform()
    assert browser.texts("#notice") == ["Key disputed: released."]
    assert holder() == jobs[2].id
    # The second click of a slow double click, on the page that the first has brought.
    browser.open("/faults")
    late = "return arguments[0].dispatchEvent(new MouseEvent('click', arguments[1]))"
    click = {"detail": 2, "bubbles": True, "cancelable": True}
    assert not browser.chromium.execute_script(late, browser.find(button), click)
    who = sql("select who from audit where subject = 'disputed' order by id")
    assert who == [("day shift (dashboard)",), ("night shift (dashboard)",)]


def test_one_cause_is_retried_by_keyboard_and_only_once_by_two_operators(browser, ledger, sql):
    @ledger.task(queue="billing", max_attempts=1)
    def bill(order: int) -> None:
        raise (OSError, KeyError, ValueError)[min(order % 4, 2)](f"order {order}")

    ledger.submit_many(map(bill.request, range(12)))
    drain(ledger, raise_errors=False)
    browser.open("/?queue=billing")
    assert len(browser.texts("#causes .summary")) == 3
    browser.keys(Keys.TAB, Keys.ENTER)  # Skips the header.
    browser.tab_to("Retry…")
    with browser.leaving():
        browser.keys(Keys.ENTER)
    wait_until(lambda: browser.texts("#count") == ["6 jobs"])
    preview = browser.chromium.current_url.removeprefix(browser.base)
    with browser.another_operator("day shift") as other:
        other.open(preview)
        other.press("Retry 6 jobs")
        assert other.texts("#notice") == ["6 jobs retried."]
    drain(ledger, raise_errors=False)
    browser.tab_to("Retry 6 jobs")
    with browser.leaving():
        browser.keys(Keys.ENTER)
    assert browser.texts("#notice") == ["Left alone: 6 jobs that had changed since the preview."]
    assert sql("select who, jobs from audit where subject ~ 'fingerprint'") == [
        ("day shift (dashboard)", 6)
    ]


def test_a_job_is_mended_and_rerun_from_a_step(browser, ledger):
    calls = []

    @ledger.task
    def ship(city: str) -> str:
        for step in ("pay", "label\n%41"):
            current_run().step(step, calls.append, step[0])
        if city != "Oslo":
            raise Fail("no such city")
        return city

    job = ship.submit("Olso")
    drain(ledger, raise_errors=False)
    browser.open(f"/jobs/{job.id}")
    browser.press("Mend…")
    browser.type("from_step", "label")
    browser.chromium.find_element("name", "args").clear()
    browser.type("args", '{"city": "Oslo"')
    browser.press("Retry job")
    assert "must be JSON" in browser.texts("#problem")[0]
    browser.type("args", "}")
    browser.press("Retry job")
    drain(ledger, raise_errors=False)
    assert (job.result(0), calls) == ("Oslo", ["p", "l", "l"])


def test_a_search_by_argument_shows_its_progress_and_can_be_stopped(browser, ledger, tune):
    jobs = ledger.submit_many(ledger.ref("sought").request(customer=n % 150) for n in range(300))
    tune(search_rows=50, search_page_seconds=0)
    # Holds the pages that the script asks for, so that the search is still under way.
    hold = """const ask = fetch;
        fetch = (...all) => window.free ? ask(...all) : new Promise((_, fail) => {
            all[1].signal.onabort = fail })"""
    added = browser.chromium.execute_cdp_cmd(
        "Page.addScriptToEvaluateOnNewDocument", {"source": hold}
    )
    with browser.leaving():
        browser.keys("/", "customer=7", Keys.ENTER)
    browser.chromium.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", added)
    assert re.match(r"Searching: 0 found in the newest [1-9]", browser.texts("#searching span")[0])
    browser.press_in_place("Stop")
    assert browser.texts("#searching span")[0].startswith("Stopped")
    browser.chromium.execute_script("window.free = true")
    browser.press_in_place("Go on")
    wait_until(lambda: browser.texts("#searching span") == ["Searched all jobs: 2 found."])
    assert browser.texts("td:first-child") == [str(jobs[157].id), str(jobs[7].id)]


def test_a_repair_under_a_prefix_behind_a_tls_proxy(chromium, ledger, postgres_url, tmp_path):
    job = ledger.ref("proxied").submit()
    where = "--url", postgres_url, "--schema", ledger.schema, "--prefix", "/behind"
    # The proxy's certificate is made for this test.
    chromium.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
    with serving(tmp_path, *where) as server, tls_proxy(server.port) as port:
        browser = Browser(chromium, f"https://127.0.0.1:{port}/behind")
        browser.open(f"/jobs/{job.id}/")
        browser.sign_in()
        assert [(it["path"], it["secure"]) for it in chromium.get_cookies()] == [("/behind", True)]
        browser.press("Cancel job")
        assert chromium.current_url == f"{browser.base}/jobs/{job.id}"
        chromium.get("about:blank")
    assert job.snapshot().state == "cancelled"
