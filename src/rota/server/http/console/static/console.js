// Pages are drawn on the server. These modules only send their forms, and keep them current.

import { call, say } from "./calls.js";
import "./forms.js";
import "./live.js";
import { localise } from "./times.js";

localise(document);

// Until all of the page's scripts have run, they would miss a click or what is typed, so base.css hides the forms.
document.addEventListener("DOMContentLoaded", () => document.documentElement.toggleAttribute("data-ready", true));

document.querySelector(".menu")?.addEventListener("click", ({ currentTarget: button }) => {
  button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") === "false");
});

document.getElementById("theme")?.addEventListener("click", () => {
  const root = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || preferred) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === preferred ? "" : chosen;
  document.cookie = `rota-theme=${root.dataset.theme}; path=/; max-age=31536000; samesite=lax`;
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copies]")) return;
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
});

// A download cannot carry the session's header, so the server first gives it an address with a ticket.
async function download(event) {
  const link = event.target.closest("a[download]");
  if (!link) return;
  event.preventDefault();
  try {
    location.assign((await (await call(link.href)).json()).location);
  } catch (error) {
    say(document.getElementById("page-error"), error.message);
  }
}
document.addEventListener("click", download);
document.addEventListener("auxclick", (event) => event.button === 1 && download(event));

// A link from `rota console` has its code after the #.
function spendLink() {
  const form = document.getElementById("sign-in");
  if (!form || !location.hash) return;
  form.elements.link.value = location.hash;
  history.replaceState(null, "", location.pathname + location.search);
  form.requestSubmit();
  form.elements.link.value = "";
}
addEventListener("hashchange", spendLink);
spendLink();
