// An outside agent for Node.js 20 or later, with no dependencies.
//
//     JOBLEDGER_API=http://127.0.0.1:8000/api JOBLEDGER_TOKEN=... node agent.mjs
//
// Put your own work in `handlers`. A handler gets the job's arguments, `emit` for its stream, and a
// `signal` that aborts when the run should stop. What it returns is the job's result.
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";

const handlers = {
  async count_words({ text, pause = 0 }, { emit, signal }) {
    const words = text.split(/\s+/).filter(Boolean);
    for (const word of words) {
      await sleep(pause * 1000, null, { signal });
      await emit(word);
    }
    return words.length;
  },
};

const API = process.env.JOBLEDGER_API ?? "http://127.0.0.1:8000/api";
const TOKEN = process.env.JOBLEDGER_TOKEN;
const SLOTS = 4;
const WAIT_SECONDS = 20;

class Refused extends Error {
  constructor(status, { error, message }) {
    super(message);
    Object.assign(this, { status, word: error });
  }
}

// Tries until the server answers, however long it is away. `makeBody` is called for each try.
async function post(path, makeBody, seconds = 10) {
  for (;;) {
    const request = {
      method: "POST",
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
  const emit = async (...chunks) => {
    const reply = await post(`${path}/chunks`, () => ({ chunks, offset }));
    offset = reply.offset;
    if (reply.stop) stopper.abort();
  };

  await report("resource_attach", "ready", "turn_started");
  try {
    const result = await handlers[run.task](run.args, { emit, signal: stopper.signal });
    await report("turn_ended", "complete");
    await post(`${path}/finish`, () => ({ result: result ?? null }));
  } catch (error) {
    // A run that was asked to stop finishes too: only then does its key go to the next job.
    await post(`${path}/finish`, () => ({ error: String(error?.stack ?? error) }));
  }
}

// One incarnation, until the ledger ends it.
async function live() {
  let { id, lease } = await post("/incarnations", () => ({ host: hostname(), pid: process.pid }));
  const me = `/incarnations/${id}`;
  const held = new Map();
  let over = false;

  async function claim(wait) {
    const wanted = { tasks: Object.keys(handlers), limit: SLOTS - held.size, wait };
    const reply = await post(`${me}/claim`, () => wanted, wait + 10);
    lease = reply.lease;
    for (const run of reply.runs) {
      const stopper = new AbortController();
      const done = work(`${me}/runs/${run.sequence}`, run, stopper)
        .catch((error) => console.error(`job ${run.job_id}: ${error.message}`))
        .finally(() => held.delete(run.sequence));
      held.set(run.sequence, { stopper, done });
    }
  }

  async function keepClaiming() {
    while (!over) {
      if (held.size < SLOTS) await claim(WAIT_SECONDS);
      else await Promise.race([...held.values()].map((run) => run.done));
    }
  }

  async function keepBeating() {
    while (!over) {
      const { stop } = await post(`${me}/heartbeat`, () => ({ runs: [...held.keys()] }), lease / 2);
      for (const sequence of stop) held.get(sequence)?.stopper.abort();
      await sleep((lease * 1000) / 4);
    }
  }

  try {
    await claim(0); // Tells us the lease of our tasks.
    await Promise.all([keepClaiming(), keepBeating()]);
  } catch (error) {
    if (error.word !== "incarnation_ended" && error.word !== "not_found") throw error;
    console.error(error.message);
  } finally {
    over = true;
    for (const run of held.values()) run.stopper.abort();
  }
}

for (;;) await live();
