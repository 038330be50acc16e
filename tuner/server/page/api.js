// The daemon's routes. They are relative, so the page also works behind a proxy's prefix.

import { ask, byId } from "./dom.js";
import { keep, recall } from "./storage.js";

const COMMAND_PATIENCE_MS = 15000;

let key = recall("key");
let asking = null;

export const getStatus = (patienceMs) => json("status", { patienceMs });

export const control = (route) => json(route, { method: "POST", patienceMs: COMMAND_PATIENCE_MS });

/** Yields each event of one generation, up to `done`. */
export async function* generate(body, signal) {
  const response = await call("generate/stream", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, detail: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.type === "error") throw new Error(event.message);
      yield event;
      if (event.type === "done") return;
    }
  }
  throw new Error("The connection to the daemon ended before the answer did.");
}

async function json(route, options) {
  return (await call(route, options)).json().catch(explain);
}

async function call(route, { patienceMs, ...options }) {
  for (;;) {
    const sent = key;
    // No other site can send this header unasked, so it vouches for us behind a proxy.
    const headers = { "X-Requested-With": "spectune", ...options.headers };
    if (sent) headers.Authorization = `Bearer ${bytes(sent)}`;
    // For each try, since the time that it takes to type a key is not the daemon's.
    if (patienceMs) options.signal = AbortSignal.timeout(patienceMs);
    const response = await fetch(route, { ...options, headers, cache: "no-store" }).catch(explain);
    if (response.ok) return response;
    if (response.status !== 401) throw await failure(response);
    if (key === sent) await (asking ??= askForKey());
  }
}

/** A browser's own words, such as "Failed to fetch", name neither the cause nor the cure. */
function explain({ name }) {
  const [kind, message] = ["TimeoutError", "AbortError"].includes(name)
    ? ["silent", "The daemon is not answering. It may be paused, or its machine overloaded."]
    : ["gone", "The daemon cannot be reached. Check that “spectune serve” is running."];
  throw Object.assign(new Error(message), { kind });
}

async function askForKey() {
  byId("key-fault").hidden = !key;
  byId("key").value = "";
  // Nothing works without it, so a dismissed dialog comes back.
  while (!(await ask(byId("key-dialog"))));
  key = byId("key").value.trim();
  keep("key", key);
  asking = null;
}

async function failure(response) {
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The daemon answered ${response.status}.`;
  return Object.assign(new Error(message), { status: response.status });
}

/** A header holds bytes, and `fetch` throws on any other character. */
const bytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
