// Keys, ticks, charts' figures, and the guard against sending a repair twice.

const POSTS = "form[method=post]";

// A double click's second half can land on the next page, where another job's button may be.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(`${POSTS} button`)) event.preventDefault();
});

addEventListener("submit", (event) => {
  if (!event.target.matches(POSTS)) return;
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
});

function freeForms() {
  for (const form of document.querySelectorAll("form[aria-busy]")) form.ariaBusy = null;
}

// The browser came back to this page, or the operator stopped the next one from loading.
addEventListener("pageshow", freeForms);
globalThis.navigation?.addEventListener("navigateerror", freeForms);

addEventListener("formdata", (event) => {
  if (event.target.method !== "get") return;
  // Empty filters would only make the address long.
  for (const name of new Set(event.formData.keys())) {
    if (!event.formData.getAll(name).some(Boolean)) event.formData.delete(name);
  }
});

addEventListener("change", (event) => {
  if (event.target.id !== "tick-all") return;
  for (const box of document.querySelectorAll("[form=ticked]:enabled")) {
    box.checked = event.target.checked;
  }
});

function readColumn(chart, column) {
  chart.querySelector("g.read")?.classList.remove("read");
  column?.classList.add("read");
  chart.querySelector("output").textContent = column?.dataset.caption ?? "";
}

addEventListener("pointerover", (event) => {
  const chart = event.target.closest(".chart");
  if (chart) readColumn(chart, event.target.closest("g"));
});

addEventListener("keydown", (event) => {
  const chart = event.target.closest(".chart");
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const isPlain = !event.ctrlKey && !event.metaKey && !event.altKey;
  if (chart && step && isPlain) {
    const columns = [...chart.querySelectorAll("g")];
    const place = columns.indexOf(chart.querySelector("g.read"));
    readColumn(chart, columns.at(place < 0 ? -1 : (place + step) % columns.length));
    event.preventDefault();
  } else if (event.key === "/" && isPlain && !event.target.matches("input:not([type=checkbox]), textarea, select")) {
    document.querySelector("[name=q]")?.focus();
    event.preventDefault();
  }
});
