// Follows a run's log from its end, so that one of any size opens at once.

import { call, pause, untilVisible } from "./calls.js";

const MOST = 2_000_000; // bytes kept while following
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;

const view = document.getElementById("log");
const earlier = document.getElementById("earlier");
let start = null;
let bytes = new Uint8Array();

async function piece(query, purpose) {
  const response = await call(`${view.dataset.source}?${new URLSearchParams(query)}`, { purpose });
  const [at, ended] = [Number(response.headers.get("Rota-Start")), response.headers.get("Rota-Ended") === "true"];
  return { at, ended, data: new Uint8Array(await response.arrayBuffer()) };
}

function joined(first, second) {
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

// Draws the log as a terminal would: a progress bar shows its last state, and a first line that was cut is left out.
function draw() {
  const lines = new TextDecoder().decode(bytes, { stream: true }).replace(ESCAPES, "").split("\n");
  const whole = start > 0 && lines.length > 2 ? lines.slice(1) : lines;
  const text = whole.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
  const shown = view.firstChild;
  if (shown && text.startsWith(shown.data)) shown.appendData(text.slice(shown.length)); // keeps a selection
  else view.textContent = text;
  earlier.hidden = !start;
}

function append({ at, data }) {
  const following = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  if (start !== null && at === start + bytes.length) bytes = joined(bytes, data);
  else [start, bytes] = [at, data];
  if (bytes.length > (following ? MOST : 10 * MOST)) [start, bytes] = [start + bytes.length - MOST / 2, bytes.slice(-MOST / 2)];
  draw();
  if (following) view.scrollTop = view.scrollHeight;
}

earlier.addEventListener("click", async () => {
  const { at, data } = await piece({ end: start }, "ask");
  if (at + data.length !== start) return;
  const below = view.scrollHeight - view.scrollTop;
  [start, bytes] = [at, joined(data, bytes)];
  draw();
  view.scrollTop = view.scrollHeight - below;
});

for (;;) {
  let wait = 1;
  try {
    const next = start === null ? await piece({}, "ask") : await piece({ start: start + bytes.length }, "refresh");
    if (start === null || next.data.length) append(next);
    view.dataset.empty = next.ended ? "It wrote nothing." : "Nothing yet.";
    if (next.ended && !next.data.length) break;
  } catch (error) {
    view.dataset.empty = error.message;
    wait = 5;
  }
  await pause(wait);
  await untilVisible();
}
