// Keeps the page fresh and says how old it is, and carries a long search on.

const REFRESH_MS = 5000;
const main = document.querySelector("main");
const [stale, freshness, freeze] = ["stale", "freshness", "freeze"].map((id) => document.getElementById(id));
const searching = document.getElementById("searching");
// A refresh would lose what a search has added.
const isLive = !("still" in main.dataset) && !searching;
let shownAt = Date.now();
let askedAt = shownAt;
let isAsking = false;
let isHeld = false;

async function fetchPage(address, signal = AbortSignal.timeout(15000)) {
  const response = await fetch(address, { signal, redirect: "manual", headers: { "X-Refresh": "1" } });
  // The sign-in has ended: ours, or that of a host, which redirects to its own page.
  if ((response.status === 401 || response.type === "opaqueredirect") && !isInUse()) location.reload();
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// While the operator prepares a repair, what it names must stay what they saw.
function isInUse() {
  return Boolean(
    getSelection().toString() ||
    main.querySelector("form[method=post]:focus-within, [type=checkbox]:is(:checked, :focus-visible)") ||
    (matchMedia("(hover: hover)").matches && main.querySelector("form[method=post]:hover, [form=ticked]:hover")) ||
    [...main.querySelectorAll("[name=why]")].some((field) => field.value)
  );
}

function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const name = node.id || node.dataset.key || (node.matches("div, section, form") && node.classList[0]);
  return `${node.nodeName} ${name}`;
}

// Changes only what differs, so that focus, scrolling and open details stay as they are.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  if (old.matches("[role=search], [data-keep]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.matches("g") && name === "class") continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const left = [...old.childNodes];
  for (const child of [...fresh.childNodes]) {
    const near = child.nodeType === Node.ELEMENT_NODE ? left : left.slice(0, 1);
    const place = near.findIndex((node) => keyOf(node) === keyOf(child));
    if (place < 0) {
      old.insertBefore(child, left[0] ?? null);
    } else {
      for (const gone of left.splice(0, place)) gone.remove();
      update(left.shift(), child);
    }
  }
  for (const gone of left) gone.remove();
}

// What names a link in every version of the page.
function nameOf(link) {
  return [link.closest("[data-key]")?.dataset.key, link.dataset.key ?? link.getAttribute("href")].join();
}

function findLink(root, name) {
  return [...root.querySelectorAll("main :is(a, summary)")].find((link) => nameOf(link) === name);
}

async function refresh() {
  isAsking = true;
  try {
    const page = await fetchPage(location.href);
    const focused = main.querySelector(":is(a, summary):focus-visible");
    const name = focused && nameOf(focused);
    stale.hidden = true;
    isHeld = isInUse() || freeze.ariaPressed === "true" || Boolean(focused && !findLink(page, name));
    if (isHeld) return;
    update(main, page.querySelector("main"));
    update(document.getElementById("about"), page.getElementById("about"));
    // Its row has moved, or another link has taken its place.
    if (focused && (!focused.isConnected || nameOf(focused) !== name)) {
      findLink(document, name).focus({ preventScroll: true });
    }
    shownAt = Date.now();
  } catch {
    stale.hidden = false;
  } finally {
    [isAsking, askedAt] = [false, Date.now()];
    showAge();
  }
}

function showAge() {
  const seconds = Math.floor((Date.now() - shownAt) / 1000);
  const age = seconds < 120 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`;
  const isFrozen = freeze.ariaPressed === "true";
  const isFresh = isLive && !isFrozen && !isHeld && stale.hidden && seconds * 1000 < 2 * REFRESH_MS;
  const why = isFrozen ? "Frozen · " : isHeld && stale.hidden ? "Held while you work · " : "";
  freshness.textContent = isFresh ? "Live" : `${why}${age} old`;
  freshness.className = `push ${isFresh ? "good" : !stale.hidden ? "bad" : isLive || seconds >= 60 ? "warn" : ""}`;
}

function tick() {
  const isDue = isLive && !isAsking && Date.now() - askedAt >= REFRESH_MS;
  if (isDue && !document.hidden && freeze.ariaPressed !== "true") refresh();
  showAge();
}

// Asks for one short page after another, until this one is full or the operator stops it.
async function search(signal) {
  const [status, button] = [searching.querySelector("[role=status]"), searching.querySelector("button")];
  const progress = searching.querySelector("progress");
  const rows = () => main.querySelectorAll("#jobs tbody tr").length;
  const say = (start) => {
    status.textContent = `${start}: ${rows()} found in the newest ${Math.floor(100 * progress.value)}% of all jobs.`;
  };
  let next;
  try {
    button.textContent = "Stop";
    while ((next = main.querySelector("[rel=next]")) && rows() < searching.dataset.rows) {
      say("Searching");
      const page = await fetchPage(next.href, signal);
      const [found, body] = [page.getElementById("jobs"), main.querySelector("#jobs tbody")];
      if (body) body.append(...found.querySelectorAll("tbody tr"));
      else document.getElementById("jobs").replaceWith(found);
      const after = page.querySelector("[rel=next]");
      if (after) next.href = after.href;
      else next.remove();
      progress.value = page.getElementById("chosen").dataset.searched;
    }
    if (next) say("This page is full");
    else status.textContent = `Searched all jobs: ${rows()} found.`;
    button.hidden = true;
  } catch (error) {
    say(signal.aborted ? "Stopped" : `Interrupted, as ${error.message}`);
    button.textContent = "Go on";
  }
}

if (searching) {
  const button = searching.querySelector("button");
  let stopper = null;
  button.hidden = false;
  button.onclick = async () => {
    if (stopper) return stopper.abort();
    stopper = new AbortController();
    await search(stopper.signal);
    stopper = null;
  };
  button.onclick();
}

freeze.hidden = !isLive;
freeze.onclick = () => {
  freeze.ariaPressed = String(freeze.ariaPressed !== "true");
  tick();
};
document.addEventListener("visibilitychange", tick);
setInterval(tick, 500);
showAge();
