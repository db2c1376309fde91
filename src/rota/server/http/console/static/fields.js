// Reads and fills the fields of a form, and remembers what they held before anyone typed.

const filledWith = new WeakMap(); // by form, the values that count as saved in place of its defaults
const named = (form) => [...form.elements].filter((field) => field.name && field.type !== "file");
const isTicked = (field) => field.type === "checkbox" || field.type === "radio";

// Returns each field's text by name. That of a group of checkboxes is the ticked ones' values, with commas.
export function valuesOf(form) {
  const data = new FormData(form);
  return new Map(named(form).map(({ name }) => [name, data.getAll(name).join(",")]));
}

export function fill(form, values) {
  for (const field of named(form).filter(({ name }) => values.has(name))) {
    const value = values.get(field.name);
    if (isTicked(field)) field.checked = value === true || String(value).split(",").includes(field.value);
    else field.value = value;
  }
}

// Takes these values for what the server has saved, so that changes are counted from them.
export const markSaved = (form, values) => filledWith.set(form, new Map([...(filledWith.get(form) ?? []), ...values]));

function savedValues(form) {
  const untouched = form.cloneNode(true);
  untouched.reset();
  return new Map([...valuesOf(untouched), ...(filledWith.get(form) ?? [])]);
}

// Returns the fields that were changed, as [name, saved value, typed value].
export function changesIn(form) {
  const saved = savedValues(form);
  return [...valuesOf(form)].map(([name, typed]) => [name, saved.get(name), typed]).filter(([, was, typed]) => was !== typed);
}

function labelOf(field) {
  const group = field.form.elements.namedItem(field.name) instanceof RadioNodeList && field.closest("fieldset");
  const words = group ? group.querySelector("legend") : field.labels?.[0]?.querySelector("span");
  return field.getAttribute("aria-label") ?? words?.textContent.trim();
}

// Returns what to send: the fields, and their labels for refusals to use. A form that is marked data-edits sends only
// the fields that say what it edits and those that were changed, each of the latter with what it held before.
export function bodyOf(form) {
  const body = new URLSearchParams(new FormData(form));
  if (form.hasAttribute("data-edits")) {
    for (const field of named(form)) if (field.type !== "hidden" && !field.readOnly) body.delete(field.name);
    for (const [name, was, typed] of changesIn(form)) {
      body.set(name, typed);
      body.set(`was:${name}`, was);
    }
  }
  for (const field of named(form)) if (labelOf(field)) body.set(`label:${field.name}`, labelOf(field));
  return body;
}
