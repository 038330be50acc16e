// Polls the status, and redraws from it and from the runs made on this page.

import { control, getStatus } from "./api.js";
import { drawArms } from "./arms.js";
import { drawCharts } from "./charts.js";
import { ask, byId, show } from "./dom.js";
import { drawOverview } from "./overview.js";
import { Race } from "./race.js";

const POLL_MS = 1000;

let status = null;
let hasChosenSource = false;
/** Counts commands, so that a poll that one has overtaken is dropped. */
let commands = 0;

const chosen = (name) => byId(name).querySelector(":checked").value;
const choose = (name, value) => (byId(name).querySelector(`[value=${value}]`).checked = true);

const race = new Race((mode) => {
  if (mode === "speculative" && !hasChosenSource) choose("source", "fixed");
  draw();
});

function draw() {
  if (!status) return;
  drawOverview(status, chosen("regime"));
  drawArms(status, chosen("regime"));
  drawCharts(status, race, chosen("source"));
}

function take(latest) {
  const { greedy, sampled } = latest.regimes;
  if (!status && sampled.tokens > greedy.tokens) choose("regime", "sampled");
  status = latest;
  race.hasDraft = Boolean(status.draft);
  show(byId("freeze"), status.is_frozen ? "Unfreeze" : "Freeze");
  setState(status.is_frozen ? "Frozen" : "Live");
  draw();
}

function setState(state) {
  show(byId("state"), state);
  document.body.dataset.state = state.toLowerCase();
  byId("freeze").disabled = byId("reset").disabled = !["Frozen", "Live"].includes(state);
}

async function command(route) {
  try {
    const latest = await control(route);
    commands += 1;
    take(latest);
    byId("notice").hidden = true;
  } catch (error) {
    show(byId("notice"), `Could not ${route}: ${error.message}`);
    byId("notice").hidden = false;
  }
}

async function poll() {
  const before = commands;
  const latest = await getStatus().catch((error) => {
    setState(error.status === 503 ? "Loading" : "Offline");
  });
  if (latest && commands === before) take(latest);
}

byId("freeze").addEventListener("click", () => command(status.is_frozen ? "unfreeze" : "freeze"));
byId("reset").addEventListener("click", async () => {
  if ((await ask(byId("reset-dialog"))) === "forget") await command("reset");
});
byId("source").addEventListener("click", () => (hasChosenSource = true));
for (const name of ["source", "regime"]) byId(name).addEventListener("change", draw);
addEventListener("resize", draw);

for (;;) {
  if (!document.hidden || !status) await poll().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
