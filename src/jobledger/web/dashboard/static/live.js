// Keeps the page fresh. Everything else works without a script.

const SECONDS = 5;

function isInUse() {
  return (
    !getSelection().isCollapsed ||
    document.activeElement.closest("main form") ||
    // Another fault's button must not slide under the pointer.
    document.querySelector("details[open], main form:hover") ||
    [...document.querySelectorAll("main *")].some((part) => part.scrollTop || part.scrollLeft) ||
    [...document.querySelectorAll("main input")].some((field) => field.value !== field.defaultValue)
  );
}

async function refresh() {
  const warning = document.getElementById("stale");
  try {
    const options = { signal: AbortSignal.timeout(15000), redirect: "manual" };
    const response = await fetch(location.href, options);
    // The sign-in has ended: ours, or that of a host, which redirects to its own page.
    if (response.status === 401 || response.type === "opaqueredirect") return location.reload();
    warning.hidden = response.ok;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) return;
    if (isInUse()) return document.querySelector("footer").classList.add("resting");
    for (const part of ["main", "footer"]) {
      document.querySelector(part).replaceWith(page.querySelector(part));
    }
  } catch {
    warning.hidden = false;
  }
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, SECONDS * 1000);
}

setTimeout(keepFresh, SECONDS * 1000);
