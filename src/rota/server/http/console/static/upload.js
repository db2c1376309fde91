// Uploads the chosen files one by one, each as a stream, after asking about those that they would replace.

import { call, say } from "./calls.js";
import { agreed } from "./dialogs.js";

const form = document.querySelector("#upload form");
const [progress, refusal] = [form.querySelector("[role=status]"), form.querySelector(".refusal")];

// Returns whether all the files were sent, which they are not if the person will not replace some.
async function upload(files) {
  const body = new URLSearchParams([["form_key", form.elements.form_key.value], ...files.map(({ name }) => ["file", name])]);
  const { names, question } = await (await call(form.getAttribute("action"), { method: "POST", body })).json();
  if (names.length && !(await agreed(question, "Replace"))) return false;
  for (const [at, file] of files.entries()) {
    progress.textContent = `Sending ${file.name} (${at + 1} of ${files.length})…`;
    const address = new URL(form.elements.destination.value, location);
    address.searchParams.set("file", file.name);
    address.searchParams.set("count", at + 1);
    if (names.includes(file.name)) address.searchParams.set("replace", "yes");
    try {
      await call(address, { method: "PUT", body: file });
    } catch (error) {
      throw new Error(`${at} of ${files.length} arrived, and the upload stopped at ${file.name}.\n${error.message}`);
    }
  }
  return true;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  event.stopPropagation(); // forms.js would send it as an ordinary form
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  say(refusal, "");
  const sent = await upload([...form.elements.file.files]).catch((error) => say(refusal, error.message));
  [form.ariaBusy, progress.textContent] = [null, ""];
  if (sent) location.reload();
});

addEventListener("beforeunload", (event) => form.ariaBusy && event.preventDefault());
