"""An operator at the dashboard, in Chromium."""

from contextlib import contextmanager, suppress

from selenium.common import WebDriverException
from selenium.webdriver import ActionChains, Keys

from jobledger import Ledger
from tests.waiting import wait_until
from tests.web.serving import PREFIX, TOKEN, mounted

_REFRESH = """
const [done] = arguments, { now } = Date, ask = fetch;
window.fetch = async (...given) => {
  window.fetch = ask;
  try {
    const response = await ask(...given), text = await response.text();
    return Object.assign(response, { text: async () => text });
  } finally {
    setTimeout(done);
  }
};
Date.now = () => now() + 6000;
document.dispatchEvent(new Event("visibilitychange"));"""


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
        with self.leaving():
            self.press_in_place(label, within)

    def press_in_place(self, label, within=""):
        self.find(f"{within}//*[self::button or self::a][normalize-space()='{label}']").click()

    def find(self, path):
        found = self.chromium.find_element("xpath", path)
        # The driver would scroll it no farther than under the footer.
        self.chromium.execute_script("arguments[0].scrollIntoView({block: 'center'})", found)
        return found

    @contextmanager
    def another_operator(self, name):
        """Someone at another window, under another sign-in. This window keeps its page."""
        command, mine = self.chromium.execute_cdp_cmd, self.chromium.current_window_handle
        self.chromium.switch_to.new_window("window")
        command("Network.enable", {})
        cookies = command("Network.getCookies", {"urls": [self.base]})["cookies"]
        command("Network.clearBrowserCookies", {})
        try:
            self.open("/")
            self.sign_in(name)
            yield self
        finally:
            command("Network.setCookies", {"cookies": cookies})
            self.chromium.close()
            self.chromium.switch_to.window(mine)

    @contextmanager
    def leaving(self):
        self.chromium.execute_script("window.left = true")
        yield
        arrived = "return !window.left && document.readyState === 'complete'"

        def has_arrived():
            with suppress(WebDriverException):  # The page went while the script ran.
                return self.chromium.execute_script(arrived)

        wait_until(has_arrived)

    def keys(self, *keys):
        ActionChains(self.chromium).send_keys(*keys).perform()

    def focused(self):
        return self.chromium.execute_script("return document.activeElement.innerText")

    def tab_to(self, label):
        for _ in range(60):
            self.keys(Keys.TAB)
            if self.focused() == label:
                return
        raise AssertionError(f"Tab does not reach {label!r}")

    def refresh_in_place(self):
        """Moves the page's clock on, and waits for the refresh that falls due."""
        self.chromium.execute_async_script(_REFRESH)

    def sign_in(self, name="night shift"):
        self.type("token", TOKEN)
        self.type("name", name)
        self.press("Sign in")
