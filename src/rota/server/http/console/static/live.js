// Keeps a signed-in page current, by asking for it again and changing what differs.
// It leaves alone a form that is in use, and whatever a script draws, which is marked data-still.

import { call, pause, say, untilVisible } from "./calls.js";
import { localise } from "./times.js";

const FIELDS = "input:not([type=hidden]), select, textarea";

function isEdited(field) {
  if (field.options) return field.selectedIndex !== Math.max([...field.options].findLastIndex((each) => each.defaultSelected), 0);
  return ["checkbox", "radio"].includes(field.type) ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
}

function isInUse(form) {
  if (form.closest("dialog")) return form.closest("dialog").open;
  if (form.hasAttribute("aria-busy") || form.querySelector(".refusal:not(:empty)")) return true;
  return [...form.querySelectorAll(FIELDS)].some((field) => field === document.activeElement || isEdited(field));
}

// Returns the elements that must stay as they are. A form in a row holds its whole list, since rows have no names.
function stillParts() {
  const forms = [...document.forms].filter(isInUse);
  return [
    ...document.querySelectorAll("[data-still]"),
    ...[...document.forms].map((form) => document.getElementById(form.dataset.shows)).filter(Boolean),
    ...forms.map((form) => form.closest("dialog") ?? form.closest("tbody, ul, ol") ?? form),
  ];
}

// Returns what an element is known by. A form that is only a button is known by all that it sends, so that neither a
// click nor a question that is still open can come to mean another thing.
function identity(element) {
  const heading = element.matches(".card") && element.querySelector("h2")?.textContent;
  const sends = element.matches("form") && !element.querySelector(FIELDS) && [...new FormData(element)];
  return JSON.stringify([element.nodeName, element.getAttribute("id"), element.getAttribute("action"), heading, sends]);
}

// Returns the first node from `old` on that stands for `fresh`.
function counterpart(fresh, old) {
  if (!(fresh instanceof Element)) return old?.nodeType === fresh.nodeType ? old : null;
  const wanted = identity(fresh);
  while (old && !(old instanceof Element && identity(old) === wanted)) old = old.nextSibling;
  return old;
}

// Changes only what differs, so that focus, selections and scrolling stay where they are.
function update(old, fresh, still) {
  if (still.includes(old) || old.isEqualNode(fresh)) return;
  if (!(old instanceof Element)) return old.replaceWith(fresh);
  if (old.nodeName === "DETAILS") fresh.open = old.open;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  let next = old.firstChild;
  const removeUpTo = (end) => {
    while (next !== end) {
      const gone = next;
      next = next.nextSibling;
      if (!still.some((part) => gone.contains(part))) gone.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    const kept = counterpart(child, next);
    if (kept) {
      removeUpTo(kept);
      next = kept.nextSibling;
      update(kept, child, still);
    } else {
      old.insertBefore(child, next);
    }
  }
  removeUpTo(null);
}

async function refresh() {
  const response = await call(location.href, { purpose: "refresh" });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.querySelector("main")) return;
  localise(page);
  document.title = page.title;
  update(document.querySelector("main"), page.querySelector("main"), stillParts());
  document.dispatchEvent(new Event("refreshed"));
}

async function keepCurrent() {
  const pageError = document.getElementById("page-error");
  let [failed, took] = [false, 0];
  while (document.querySelector("main[data-live]")) {
    const every = Number(document.querySelector("main").dataset.live); // seconds
    await pause(Math.max(every, Math.min(3 * took, 30))); // a slow page, such as a search of all history, asks less often
    await untilVisible();
    const began = performance.now();
    try {
      await refresh();
      if (failed) say(pageError, "");
      failed = false;
    } catch (error) {
      say(pageError, `This page is out of date. ${error.message}`);
      failed = true;
    }
    took = (performance.now() - began) / 1000;
  }
}

keepCurrent();
