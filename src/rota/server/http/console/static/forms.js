// Sends forms without leaving the page, so that a refusal loses nothing that was typed.

import { addDetails, call, Refusal, say } from "./calls.js";
import { agreed } from "./dialogs.js";
import { bodyOf, markSaved, valuesOf } from "./fields.js";
import { localise } from "./times.js";

const SLOW = 1500; // milliseconds

const refusalIn = (form) => form.querySelector(".refusal") ?? document.getElementById("page-error");
const paragraph = (className) => Object.assign(document.createElement("p"), { className });

// The server does an action once for each key and set of values, so sending a form again is safe.
// `lost` has the values of a try that got no answer, and when it was sent.
const states = new WeakMap();
function stateOf(form) {
  if (!states.has(form)) states.set(form, { key: crypto.getRandomValues(new Uint32Array(4)).join("-"), tries: 0, previews: 0 });
  return states.get(form);
}

// Shows what a form would do, in the element that its data-shows names. Only the latest answer counts.
// A preview with the purpose "refresh" does not dim the one that it replaces.
async function preview(form, purpose = "ask") {
  const [place, state] = [document.getElementById(form.dataset.shows), stateOf(form)];
  const turn = ++state.previews;
  state.placeholder ??= place.innerHTML;
  state.previewed = String([...valuesOf(form)]);
  if (purpose !== "refresh") place.setAttribute("aria-busy", "true");
  try {
    const html = await (await call(form.dataset.preview, { method: "POST", body: bodyOf(form), purpose })).text();
    if (turn !== state.previews) return;
    place.innerHTML = html;
    localise(place);
  } catch (error) {
    if (turn !== state.previews) return;
    place.replaceChildren(paragraph("warning"));
    say(place.firstChild.appendChild(document.createElement("span")), error.message);
  }
  place.removeAttribute("aria-busy");
}

// Takes away a preview of other values than the form now has. A form that is marked data-eager gets a new one.
function outdatePreview(form) {
  const [place, state] = [document.getElementById(form.dataset.shows), stateOf(form)];
  state.previews++;
  if (form.hasAttribute("data-eager")) {
    place.setAttribute("aria-busy", "true");
    clearTimeout(state.timer);
    state.timer = setTimeout(() => preview(form), 350);
  } else {
    if (state.placeholder !== undefined) place.innerHTML = state.placeholder;
    place.removeAttribute("aria-busy");
  }
}

// Sends a form, and returns the answer. The server may first have questions; if one gets a no, it returns null.
async function send(form) {
  const [body, state] = [bodyOf(form), stateOf(form)];
  const values = String(body);
  body.set("action_key", state.key);
  if (state.lost?.values !== values) state.lost = null;
  for (;;) {
    const sentAt = Date.now();
    body.set("ms_since_lost_try", state.lost ? Math.max(sentAt - state.lost.sentAt, 0) : "");
    try {
      return await (await call(form.getAttribute("action"), { method: "POST", body })).json();
    } catch (error) {
      if (!(error instanceof Refusal)) state.lost ??= { values, sentAt };
      if (error.answer?.error !== "unconfirmed") throw error;
      if (!(await agreed(error.message, error.answer.verb ?? "Go on", error.answer.details))) return null;
      if (error.answer.repeats) state.lost = null;
      else body.set("confirmed", "yes");
    }
  }
}

function showRefusal(form, error) {
  const advice = error instanceof Refusal ? "" : "\nThis may have been done already. Send it again from this page to be sure.";
  say(refusalIn(form), error.message + advice);
  addDetails(refusalIn(form), error.answer?.details);
  // The person has now seen what someone else saved, so sending the form again replaces that.
  markSaved(form, Object.entries(error.answer?.saved ?? {}));
  form.elements.namedItem(error.answer?.field ?? "")?.focus?.();
}

function showWorking(form) {
  const note = Object.assign(paragraph("working"), { role: "status", textContent: "Still working on it…" });
  form.querySelector(".refusal")?.before(note);
}

function setBusy(form, busy) {
  const state = stateOf(form);
  clearTimeout(state.slow);
  form.querySelector(".working")?.remove();
  form.ariaBusy = busy ? "true" : null;
  if (busy) state.slow = setTimeout(() => showWorking(form), SLOW);
}

let leaving = false;
function leave(answer) {
  if (leaving) return; // a second visit would miss the notice
  leaving = true;
  if (answer.session) localStorage.setItem("rota-session", answer.session);
  location.assign(answer.location);
}

// A form may be sent again while it is on its way. Only the latest try's refusal is shown.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (event.submitter?.matches("[data-previews]")) return preview(form);
  if (form.dataset.ask && !(await agreed(form.dataset.ask, event.submitter.firstChild.textContent))) return;
  const turn = ++stateOf(form).tries;
  setBusy(form, true);
  say(refusalIn(form), "");
  try {
    const answer = await send(form);
    if (answer) return leave(answer);
  } catch (error) {
    if (turn === stateOf(form).tries) showRefusal(form, error);
  }
  if (turn === stateOf(form).tries) setBusy(form, false);
});

document.addEventListener("reset", ({ target: form }) => {
  say(refusalIn(form), "");
  if (form.dataset.shows) outdatePreview(form);
});

document.addEventListener("input", ({ target }) => {
  if (target.form?.dataset.shows) outdatePreview(target.form);
  target.removeAttribute("data-suggested");
  if (target.name !== "script") return;
  // A field overrides a script's #SBATCH lines, so untouched fields are cleared when the script has such lines.
  const directed = /^\s*#(SBATCH|SLURM)\b/m.test(target.value);
  for (const field of target.form.querySelectorAll("[data-suggested]")) {
    field.value = directed ? "" : field.defaultValue;
    field.placeholder = directed ? "As the script says" : "";
  }
});

// The browser may bring a page back as it was left, with its form still on the way.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

// A refresh may have put someone else's settings into an untouched form.
document.addEventListener("refreshed", () => {
  for (const form of document.querySelectorAll("form[data-shows]")) {
    if (form.hasAttribute("data-eager")) preview(form, "refresh");
    else if (stateOf(form).previewed !== String([...valuesOf(form)])) outdatePreview(form);
  }
});

document.querySelectorAll("form[data-eager]").forEach((form) => preview(form));
