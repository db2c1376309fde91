// Sends forms without leaving the page, so that a refusal loses nothing that was typed.

import { call, say } from "./calls.js";
import { localise } from "./times.js";

const post = (address, form) => call(address, { method: "POST", body: new URLSearchParams(new FormData(form)) });
const refusalIn = (form) => form.querySelector(".refusal") ?? document.getElementById("page-error");

function agreed(question, verb) {
  const dialog = document.getElementById("question");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

// Shows what a form would do, in the element that its data-shows names. Only the latest answer counts.
let previews = 0;
async function preview(form) {
  const place = document.getElementById(form.dataset.shows);
  const turn = ++previews;
  place.setAttribute("aria-busy", "true");
  try {
    const html = await (await post(form.dataset.preview, form)).text();
    if (turn !== previews) return;
    place.innerHTML = html;
    localise(place);
  } catch (error) {
    if (turn !== previews) return;
    place.replaceChildren(Object.assign(document.createElement("p"), { className: "warning" }));
    say(place.firstChild.appendChild(document.createElement("span")), error.message);
  }
  place.removeAttribute("aria-busy");
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (event.submitter?.matches("[data-previews]")) return preview(form);
  if (form.hasAttribute("aria-busy")) return;
  if (form.dataset.ask && !(await agreed(form.dataset.ask, event.submitter.firstChild.textContent))) return;
  form.setAttribute("aria-busy", "true");
  say(refusalIn(form), "");
  try {
    const answer = await (await post(form.getAttribute("action"), form)).json();
    if (answer.session) localStorage.setItem("rota-session", answer.session);
    // Going back must not land on a page that sends the browser forward again.
    location[form.hasAttribute("data-sends-itself") ? "replace" : "assign"](answer.location);
  } catch (error) {
    say(refusalIn(form), error.message);
    form.removeAttribute("aria-busy");
  }
});

// The browser may bring a page back as it was left, with its form still on the way.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

document.querySelector("form[data-sends-itself]")?.requestSubmit();

// A field overrides a script's #SBATCH lines, so untouched fields are cleared when the script has such lines.
document.addEventListener("input", ({ target }) => {
  target.removeAttribute("data-suggested");
  if (target.name !== "script") return;
  const directed = /^\s*#(SBATCH|SLURM)\b/m.test(target.value);
  for (const field of target.form.querySelectorAll("[data-suggested]")) {
    field.value = directed ? "" : field.defaultValue;
    field.placeholder = directed ? "As the script says" : "";
  }
});

for (const form of document.querySelectorAll("form[data-eager]")) {
  let timer;
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => preview(form), 350);
  });
  preview(form);
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-closes]")) target.closest("dialog").close();
  const opener = target.closest("[data-opens]");
  if (!opener) return;
  const dialog = document.getElementById(opener.dataset.opens);
  const form = dialog.querySelector("form");
  form.reset();
  say(refusalIn(form), "");
  for (const [name, value] of Object.entries(JSON.parse(opener.dataset.values))) {
    const field = form.elements.namedItem(name);
    if (field) field[field.type === "checkbox" ? "checked" : "value"] = value;
  }
  dialog.showModal();
});
