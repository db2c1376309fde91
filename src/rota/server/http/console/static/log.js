// Follows a run's log from its end, so that one of any size opens at once.

import { call, pause, say, untilVisible } from "./calls.js";

const MOST = 2_000_000; // bytes kept while following
const SCREENFUL = 4000; // characters
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;

const view = document.getElementById("log");
const earlier = document.getElementById("earlier");
const download = document.getElementById("whole-log");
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

// Draws the log as a terminal would: a progress bar shows its last state. A first line that was cut is marked.
function draw() {
  const whole = (start > 0 ? "…" : "") + new TextDecoder().decode(bytes, { stream: true }).replace(ESCAPES, "");
  const text = whole.split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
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

// Reads back until there is more to show. A progress bar can fill many pieces, and still be one line.
async function showEarlier(mostBytes) {
  const [shown, least] = [view.textContent.length, start - mostBytes];
  while (start > Math.max(least, 0) && view.textContent.length < shown + SCREENFUL) {
    const { at, data } = await piece({ end: start }, "ask");
    if (at + data.length !== start || !data.length) return;
    const below = view.scrollHeight - view.scrollTop;
    [start, bytes] = [at, joined(data, bytes)];
    draw();
    view.scrollTop = view.scrollHeight - below;
  }
}

earlier.addEventListener("click", () => showEarlier(5 * MOST).catch(({ message }) => say(document.getElementById("page-error"), message)));

for (;;) {
  let wait = 1;
  try {
    const isFirst = start === null;
    const next = isFirst ? await piece({}, "ask") : await piece({ start: start + bytes.length }, "refresh");
    if (isFirst || next.data.length) append(next);
    if (isFirst && view.textContent.length < SCREENFUL) await showEarlier(MOST / 2);
    download.hidden = false;
    view.dataset.empty = next.ended ? "It wrote nothing." : "Nothing yet.";
    if (next.ended && !next.data.length) wait = 5; // it may yet be requeued
  } catch (error) {
    view.dataset.empty = error.message;
    download.hidden = error.status === 404;
    wait = 5;
  }
  await pause(wait);
  await untilVisible();
}
