// A bar for each long prompt that is being prefilled.

import { byId, count, html, plural, rate, show } from "./dom.js";

export function drawPrefills({ prefills }) {
  byId("prefills").hidden = !prefills.length;
  show(byId("prefills"), prefills.map(bar));
}

function bar({ prompt_tokens, cached_tokens, prefilled_tokens, seconds }) {
  const ready = cached_tokens + prefilled_tokens;
  const counts = `${count(ready)} of ${plural(prompt_tokens, "token")}`;
  const speed = `${rate(prefilled_tokens / seconds)} a second`;
  return html(
    "label",
    {},
    html("span", {}, `Prefilling a prompt: ${counts}, at ${speed}`),
    html("progress", { max: prompt_tokens, value: ready }),
  );
}
