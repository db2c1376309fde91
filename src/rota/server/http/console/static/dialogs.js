// Opens dialogs and asks questions. What was typed into a dialog is there again when the same button reopens it.

import { changesIn, fill, markSaved, valuesOf } from "./fields.js";
import { localiseText } from "./times.js";

const drafts = new Map(); // by the dialog and the words of the button that opened it
const openers = new WeakMap(); // by dialog
const draftKey = (opener) => `${opener.dataset.opens} ${opener.textContent}`;

export function agreed(question, verb) {
  const dialog = document.getElementById("question");
  dialog.querySelector("p").textContent = localiseText(question).replaceAll("`", "");
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

// Fills a dialog with its opener's values, and then with the draft.
function prepare(dialog, opener, draft) {
  const form = dialog.querySelector("form");
  form.reset();
  fill(form, new Map(Object.entries(JSON.parse(opener.dataset.values))));
  markSaved(form, valuesOf(form));
  for (const [name, was, typed] of draft) {
    markSaved(form, [[name, was]]); // so that a change which someone made meanwhile is still noticed
    fill(form, new Map([[name, typed]]));
  }
  for (const button of dialog.querySelectorAll("[data-discards]")) button.hidden = !draft.length;
}

function open(opener) {
  const dialog = document.getElementById(opener.dataset.opens);
  if (openers.has(dialog)) drafts.set(openers.get(dialog).key, changesIn(dialog.querySelector("form")));
  openers.set(dialog, { opener, key: draftKey(opener) });
  prepare(dialog, opener, drafts.get(draftKey(opener)) ?? []);
  dialog.showModal();
}

document.addEventListener("click", ({ target }) => {
  const [dialog, opener] = [target.closest("dialog"), target.closest("[data-opens]")];
  if (target.closest("[data-closes]")) dialog.close();
  if (target.closest("[data-discards]")) prepare(dialog, openers.get(dialog).opener, []);
  if (opener) open(opener);
});
