// Asks for a run's notebook until it is ready, and then opens it. A server that is restarting is waited for.

import { call, pause, Refusal, say } from "./calls.js";

const PASSING = [429, 502, 503, 504];

const form = document.getElementById("waiting");
const refusal = form.querySelector(".refusal");

async function openWhenReady() {
  form.setAttribute("aria-busy", "true");
  for (;;) {
    try {
      const response = await call(location.pathname, { method: "POST", body: new URLSearchParams(new FormData(form)) });
      say(refusal, "");
      // Going back must not land here, which would send the browser forward again.
      if (response.status !== 202) return location.replace((await response.json()).location);
    } catch (error) {
      say(refusal, error.message);
      if (error instanceof Refusal && !PASSING.includes(error.status)) return form.removeAttribute("aria-busy");
      await pause(2);
    }
  }
}

form.querySelector("button").addEventListener("click", openWhenReady);
openWhenReady();
