"""The dashboard in Chromium, mounted under a prefix in another app."""

import json
from contextlib import contextmanager

import pytest
from selenium.webdriver import Keys

from jobledger import Fail, Ledger, current_run
from tests.waiting import wait_until
from tests.web.serving import PREFIX, TOKEN, mounted, serving
from tests.web.tls_proxy import tls_proxy

HOSTILE = "\"'></title></pre><img src=x onerror=window.hit=1><script>window.hit=1</script>{{7*7}}&"


@contextmanager
def hosting(postgres_url, schema):
    with mounted(Ledger(postgres_url, schema)) as port:
        yield f"http://127.0.0.1:{port}{PREFIX}"


class Browser:
    def __init__(self, chromium, base):
        self.chromium, self.base = chromium, base

    def open(self, path):
        self.chromium.get(self.base + path)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(part => part.innerText)"
        return self.chromium.execute_script(script, selector)

    def type(self, name, text):
        self.chromium.find_element("name", name).send_keys(text)

    def press(self, label, within=""):
        """Clicks a button or link, and waits for the next page."""
        path = f"{within}//*[self::button or self::a][normalize-space()='{label}']"
        with self.leaving():
            self.chromium.find_element("xpath", path).click()

    @contextmanager
    def leaving(self):
        self.chromium.execute_script("window.left = true")
        yield
        arrived = "return !window.left && document.readyState === 'complete'"
        wait_until(lambda: self.chromium.execute_script(arrived))

    def sign_in(self):
        self.type("token", TOKEN)
        self.type("name", "night shift")
        self.press("Sign in")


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


def test_a_link_survives_signing_in(browser, ledger):
    job = ledger.ref("linked").submit()
    browser.press("Sign out")
    browser.open("/jobs?task=linked")
    browser.sign_in()
    assert browser.chromium.current_url == f"{browser.base}/jobs?task=linked"
    assert browser.texts("td:first-child") == [str(job.id)]
    assert [cookie["path"] for cookie in browser.chromium.get_cookies()] == [PREFIX]


def test_hostile_text_stays_text_on_every_page(browser, ledger, sql):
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
    with ledger.relay():
        done.result(20)
        wait_until(lambda: failed.snapshot().state == "failed")
        sql("select pause(%s, %s, %s)", HOSTILE, HOSTILE, HOSTILE)
        pages = ["/", "/jobs", "/faults", "/keys", "/relays", "/batches", "/schedules", "/audit"]
        for path in [*pages, f"/jobs/{done.id}", f"/jobs/{failed.id}"]:
            browser.open(path)
            assert HOSTILE in browser.texts("main")[0], path
            assert browser.texts("main img, main script, [onerror]") == [], path
    assert "\\x1b\\u202e" in browser.texts("#error")[0]

    with browser.leaving():
        browser.type("q", HOSTILE + Keys.ENTER)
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
    browser.press("Search older jobs")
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
        wait_until(lambda: browser.texts("#pending") == ["1"])
        assert browser.texts("#stale:not([hidden])") == []
    wait_until(lambda: browser.texts("#stale:not([hidden])"))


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
