// Polls the status, and redraws from it and from the runs made on this page.

import { control, getStatus } from "./api.js";
import { drawBeliefs, followTraffic } from "./beliefs.js";
import { drawCharts } from "./charts.js";
import { ask, byId, choose, chosen, onPress, show } from "./dom.js";
import { explainEvents } from "./events.js";
import { drawDrafters } from "./gains.js";
import { drawHead, drawHeadAdvice } from "./head.js";
import { drawOverview } from "./overview.js";
import { setUpPrompt } from "./prompt.js";
import { Race } from "./race.js";
import { showAnswering, showTrouble } from "./state.js";

const POLL_MS = 1000;
/** How long a poll may take. After one that failed, a slow link gets longer. */
const PATIENCE_MS = { usual: 3000, again: 15000 };

let status = null;
let patienceMs = PATIENCE_MS.usual;
/** The switches that the reader has set, which the page then leaves alone. */
const touched = new Set();
/** Counts commands, so that a poll that one has overtaken is dropped. */
let commands = 0;

setUpPrompt();
explainEvents();
const race = new Race((mode) => {
  if (mode === "speculative" && !touched.has("source")) choose("source", "fixed");
  draw();
});

function draw() {
  if (!status) return;
  drawOverview(status, chosen("regime"));
  drawBeliefs(status);
  drawDrafters(status);
  drawHead(status.head);
  drawHeadAdvice(status.head_advice);
  drawCharts(status, race.trial, chosen("source"));
}

function take(latest) {
  status = latest;
  race.hasDraft = Boolean(status.draft);
  race.meet(status.started_unix_seconds);
  if (!touched.has("regime")) followTraffic(status);
  showAnswering(status);
  draw();
}

async function command(route) {
  try {
    const latest = await control(route);
    commands += 1;
    take(latest);
    byId("notice").hidden = true;
  } catch (error) {
    show(byId("notice"), `Could not ${route}. ${error.message}`);
    byId("notice").hidden = false;
  }
}

async function poll() {
  const before = commands;
  const latest = await getStatus(patienceMs).catch((error) => {
    if (error.kind === "silent") race.holdUp();
    showTrouble(error);
  });
  patienceMs = latest ? PATIENCE_MS.usual : PATIENCE_MS.again;
  if (latest && commands === before) take(latest);
}

onPress(byId("freeze"), () => command(status.is_frozen ? "unfreeze" : "freeze"));
onPress(byId("reset"), async () => {
  if ((await ask(byId("reset-dialog"))) === "forget") await command("reset");
});
for (const name of ["source", "regime", "load"]) {
  byId(name).addEventListener("click", () => touched.add(name));
  byId(name).addEventListener("change", draw);
}
addEventListener("resize", draw);

for (;;) {
  if (!document.hidden || !status) await poll().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
