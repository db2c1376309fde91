// Opens dialogs and asks questions. What was typed into a dialog is there again when the same button reopens it.

import { addDetails } from "./calls.js";
import { changesIn, fill, markSaved, valuesOf } from "./fields.js";
import { localiseText } from "./times.js";

const drafts = new Map(); // by the dialog and the words of the button that opened it
const openings = new WeakMap(); // by dialog, the values that it was last opened with, and the key of its draft

export function agreed(question, verb, details) {
  const dialog = document.getElementById("question");
  dialog.querySelector("p").textContent = localiseText(question).replaceAll("`", "");
  addDetails(dialog.querySelector("p"), details);
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

// Fills a dialog with its opener's values, and then with the draft.
function prepare(dialog) {
  const [form, { values, key }] = [dialog.querySelector("form"), openings.get(dialog)];
  const draft = drafts.get(key) ?? [];
  form.reset();
  fill(form, new Map(Object.entries(values)));
  markSaved(form, valuesOf(form));
  for (const [name, was, typed] of draft) {
    markSaved(form, [[name, was]]); // so that a change which someone made meanwhile is still noticed
    fill(form, new Map([[name, typed]]));
  }
  for (const button of dialog.querySelectorAll("[data-discards]")) button.hidden = !draft.length;
}

function open(opener) {
  const dialog = document.getElementById(opener.dataset.opens);
  openings.set(dialog, { values: JSON.parse(opener.dataset.values), key: `${opener.dataset.opens} ${opener.textContent}` });
  prepare(dialog);
  dialog.showModal();
}

function discard(dialog) {
  drafts.delete(openings.get(dialog).key);
  prepare(dialog);
}

document.addEventListener("input", ({ target }) => {
  const opening = openings.get(target.closest("dialog"));
  if (opening) drafts.set(opening.key, changesIn(target.form));
});

document.addEventListener("click", ({ target }) => {
  const [dialog, opener] = [target.closest("dialog"), target.closest("[data-opens]")];
  if (target.closest("[data-closes]")) dialog.close();
  if (target.closest("[data-discards]")) discard(dialog);
  if (opener) open(opener);
});
