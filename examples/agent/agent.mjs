// An outside agent for Node.js 20 or later, with no dependencies.
//
//     JOBLEDGER_API=http://127.0.0.1:8000/api JOBLEDGER_TOKEN=... node agent.mjs
//
// Put your own work in `handlers`. A handler gets the job's arguments, then `emit`, `progress`, `step`
// and a `signal` that aborts when the run should stop. What it returns is the job's result. It can
// throw `new Retry(seconds)` to run again later at no cost.
//
// JOBLEDGER_QUEUES=a,b takes jobs only from those queues. SIGTERM or SIGINT stops the handlers and
// hands their runs back.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";

const handlers = {
  async count_words({ text, pause = 0, not_before = 0 }, { emit, progress, step, signal }) {
    const early = not_before - Date.now() / 1000;
    if (early > 0) throw new Retry(early);
    const words = await step("split", () => text.split(/\s+/).filter(Boolean));
    for (const [index, word] of words.entries()) {
      await sleep(pause * 1000, null, { signal });
      await emit(word);
      await progress(index + 1, words.length);
    }
    return words.length;
  },
};

const API = process.env.JOBLEDGER_API ?? "http://127.0.0.1:8000/api";
const TOKEN = process.env.JOBLEDGER_TOKEN;
const QUEUES = process.env.JOBLEDGER_QUEUES?.split(",");
const SLOTS = 4;
const WAIT_SECONDS = 20;
const GRACE_SECONDS = 20;

const leaving = new AbortController();

class Retry extends Error {
  constructor(seconds) {
    super("retry later");
    this.seconds = seconds;
  }
}

class Refused extends Error {
  constructor(status, { error, message }) {
    super(message);
    Object.assign(this, { status, word: error });
  }
}

// Tries until the server answers, however long it is away. `makeBody` is called for each try.
async function post(path, makeBody, { seconds = 10, method = "POST" } = {}) {
  for (;;) {
    const request = {
      method,
      headers: { authorization: `Bearer ${TOKEN}`, "content-type": "application/json" },
      body: JSON.stringify(makeBody()),
      signal: AbortSignal.timeout(Math.ceil(seconds * 1000)),
    };
    try {
      const response = await fetch(API + path, request);
      const reply = await response.json();
      if (response.ok) return reply;
      if (response.status < 500) throw new Refused(response.status, reply);
    } catch (error) {
      if (error instanceof Refused) throw error;
    }
    await sleep(100 + 100 * Math.random());
  }
}

async function work(path, run, stopper) {
  let { seq } = run;
  let offset = 0;
  const report = (...kinds) => {
    const events = kinds.map((kind) => ({ kind, generation: run.generation, seq: ++seq }));
    return post(`${path}/events`, () => ({ events }));
  };
  const record = async (kind, body) => {
    const reply = await post(`${path}/${kind}`, () => body);
    if (reply.stop) stopper.abort();
    return reply;
  };
  const emit = async (...chunks) => {
    ({ offset } = await record("chunks", { chunks, offset }));
  };
  const progress = (done, total) => record("progress", { done, total });
  const step = async (name, compute) => {
    const earlier = run.generation > 1 && (await record("steps", { name }));
    if (earlier.recorded) return earlier.result;
    return (await record("steps", { name, result: (await compute()) ?? null })).result;
  };

  let end;
  await report("resource_attach", "ready", "turn_started");
  try {
    const tools = { emit, progress, step, signal: stopper.signal };
    end = { result: (await handlers[run.task](run.args, tools)) ?? null };
    await report("turn_ended", "complete");
  } catch (error) {
    if (error instanceof Retry) end = { retry: true, retry_after: error.seconds };
    else if (stopper.signal.aborted) end = { hand_back: true };
    else end = { error: String(error?.stack ?? error) };
  }
  // A run that was asked to stop finishes too: only then does its key go to the next job.
  await post(`${path}/finish`, () => end).catch((error) => {
    if (error.word !== "invalid_request" && error.word !== "too_large") throw error;
    return post(`${path}/finish`, () => ({ error: error.message, fatal: true }));
  });
}

// One incarnation, until the ledger ends it or the process is asked to leave.
async function live() {
  let { id, lease } = await post("/incarnations", () => ({ host: hostname(), pid: process.pid }));
  const me = `/incarnations/${id}`;
  const held = new Map();
  let over = false;

  async function claim(wait) {
    // If the reply is lost, `post` sends the same `claim_id` again and gets the same runs.
    const wanted = { tasks: Object.keys(handlers), queues: QUEUES, claim_id: randomUUID() };
    const body = { ...wanted, limit: SLOTS - held.size, wait };
    const reply = await post(`${me}/claim`, () => body, { seconds: wait + 10 });
    lease = reply.lease;
    for (const run of reply.runs) {
      const [path, stopper] = [`${me}/runs/${run.sequence}`, new AbortController()];
      const unstarted = () => ({ hand_back: true, started: false });
      const ending = leaving.signal.aborted ? post(`${path}/finish`, unstarted) : work(path, run, stopper);
      const done = ending
        .catch((error) => console.error(`job ${run.job_id}: ${error.message}`))
        .finally(() => held.delete(run.sequence));
      held.set(run.sequence, { stopper, done });
    }
  }

  async function keepClaiming() {
    while (!over && !leaving.signal.aborted) {
      if (held.size < SLOTS) await claim(WAIT_SECONDS);
      else await Promise.race([...held.values()].map((run) => run.done));
    }
  }

  async function keepBeating() {
    while (!over) {
      const listing = () => ({ runs: [...held.keys()] });
      const { stop } = await post(`${me}/heartbeat`, listing, { seconds: lease / 2 });
      for (const sequence of stop) held.get(sequence)?.stopper.abort();
      await sleep((lease * 1000) / 4);
    }
  }

  async function leaveWhenAsked() {
    if (!leaving.signal.aborted) await once(leaving.signal, "abort");
    if (over) return;
    for (const run of held.values()) run.stopper.abort();
    while (held.size) await Promise.all([...held.values()].map((run) => run.done));
    await post(me, () => undefined, { method: "DELETE" });
    process.exit(0);
  }

  try {
    await claim(0); // Tells us the lease of our tasks.
    await Promise.all([keepClaiming(), keepBeating(), leaveWhenAsked()]);
  } catch (error) {
    if (error.word !== "incarnation_ended" && error.word !== "not_found") throw error;
    if (!leaving.signal.aborted) console.error(error.message);
  } finally {
    over = true;
    for (const run of held.values()) run.stopper.abort();
  }
}

for (const name of ["SIGTERM", "SIGINT"]) {
  process.once(name, () => {
    leaving.abort();
    // If a handler will not stop or the server is away, the lease runs out instead.
    setTimeout(() => process.exit(1), GRACE_SECONDS * 1000).unref();
  });
}

while (!leaving.signal.aborted) await live();
process.exit(0);
