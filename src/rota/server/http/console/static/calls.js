// Calls to the server, and what to say when one fails.

import { localiseText } from "./times.js";

// The server's no. It has the HTTP status, and the answer with its code and facts.
export class Refusal extends Error {
  constructor(status, answer) {
    super(answer.message);
    Object.assign(this, { status, answer });
  }
}

const NO_ANSWER = "The server does not answer. Running work goes on without it.";

export async function call(address, { purpose = "ask", ...options } = {}) {
  let response;
  try {
    const headers = { "Rota-Script": purpose, "Rota-Session": localStorage.getItem("rota-session") ?? "none" };
    response = await fetch(address, { ...options, headers });
  } catch {
    throw new Error(NO_ANSWER);
  }
  if (response.ok) return response;
  const json = response.headers.get("Content-Type") === "application/json";
  if (!json && response.status >= 502) throw new Error(NO_ANSWER); // from a proxy in front of the server
  throw new Refusal(response.status, json ? await response.json() : { message: await response.text() });
}

export function say(place, message) {
  const code = (text) => Object.assign(document.createElement("code"), { textContent: text });
  place.replaceChildren(...localiseText(message).split("`").map((text, at) => (at % 2 ? code(text) : text)));
}

// Adds a user's own text under a message, exactly as it is.
export function addDetails(place, details) {
  if (details) place.append(Object.assign(document.createElement("samp"), { className: "details", textContent: details }));
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

// Waits until the tab is visible, so that a hidden page makes no requests.
export async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
