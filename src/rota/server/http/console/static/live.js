// Keeps the parts of a page that are marked data-live current, by asking for the page again.

import { call, pause, say, untilVisible } from "./calls.js";
import { localise } from "./times.js";

const EVERY = 3;

// Changes only what differs, so that focus, selections and scrolling stay where they are.
function match(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE || old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  // Replace a form whose action has changed, so that a click in progress cannot land on another action.
  if (old.nodeName === "FORM" && old.getAttribute("action") !== fresh.getAttribute("action")) return old.replaceWith(fresh);
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((child, at) => (at < olds.length ? match(olds[at], child) : old.append(child)));
  for (const child of olds.slice(freshes.length)) child.remove();
}

async function refresh() {
  const response = await call(location.href, { purpose: "refresh" });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localise(page);
  if (document.querySelector("dialog[open], form[aria-busy]")) return;
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) match(part, fresh);
  }
}

async function keepCurrent() {
  const pageError = document.getElementById("page-error");
  let failed = false;
  while (document.querySelector("[data-live]")) {
    await pause(EVERY);
    await untilVisible();
    try {
      await refresh();
      if (failed) say(pageError, "");
      failed = false;
    } catch (error) {
      say(pageError, `This page is out of date. ${error.message}`);
      failed = true;
    }
  }
}

keepCurrent();
