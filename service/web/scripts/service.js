// Talks to the service. A request waits while the service is unavailable or the token is wrong, and is then retried.
// One that a click asked for fails on a wrong token, or every such click would take effect at once, much later.

import { bringIntoView, element, fill, pause, tell, withdraw } from "./view.js";

const POLL_MS = 250, RETRY_MS = 1000, ANSWER_MS = 20_000, TYPING_MS = 500, UPLOADS = 3;
const PASSING = [502, 503, 504];
const token = element("token");
let tokenChanged = Promise.withResolvers();

function announceToken() {
  sessionStorage.setItem("token", token.value);
  tokenChanged.resolve();
  tokenChanged = Promise.withResolvers();
}

if (token) {
  let typing;
  token.value = sessionStorage.getItem("token") ?? "";
  token.addEventListener("change", announceToken);
  token.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(announceToken, TYPING_MS);
  });
}

/** A header holds bytes, and a token may have any letters. */
function authorization() {
  const bytes = new TextEncoder().encode(token?.value.trim());
  return bytes.length ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
}

function refusal(status, type, text) {
  const detail = type === "application/problem+json" ? JSON.parse(text).detail : `The server answered ${status}.`;
  return Object.assign(new Error(detail), { status });
}

/** One try, which gives null if no whole answer came. A file may take any time. */
async function attempt(path, { method, body, signal, readFile }) {
  const limits = [signal, readFile ? null : AbortSignal.timeout(ANSWER_MS)].filter(Boolean);
  try {
    const response = await fetch(path, { method, body, headers: authorization(), signal: AbortSignal.any(limits) });
    return { response, body: await (readFile && response.ok ? readFile(response) : response.text()) };
  } catch {
    signal?.throwIfAborted();
    return null;
  }
}

/** For requests that are safe to repeat. A download, which has `readFile`, is tried only once. */
export async function call(path, { method = "GET", body, signal, readFile, needsToken = true, isClick = false } = {}) {
  for (;;) {
    const offered = token?.value, changed = tokenChanged.promise;
    const answer = await attempt(path, { method, body, signal, readFile });
    const status = answer?.response.status;
    if (!answer || PASSING.includes(status)) {
      if (readFile) throw new Error("The service does not answer, so nothing was downloaded. Try again.");
      tell("The service does not answer. Its jobs continue, and this page keeps trying.", "unavailable");
      await pause(RETRY_MS);
    } else if (status === 401 && token) {
      if (offered !== token.value) continue;
      token.ariaInvalid = "true";
      const cause = offered.trim() ? "That token is wrong." : "This service needs a token.";
      tell(`${cause} Enter one of its tokens at the top of the page.`, "token");
      if (isClick) {
        bringIntoView(token);
        throw new DOMException(cause, "AbortError"); // The user has been told.
      }
      await changed;
    } else {
      withdraw("unavailable");
      if (needsToken && token) {
        token.ariaInvalid = "false";
        withdraw("token");
      }
      if (answer.response.ok) return answer;
      throw refusal(status, answer.response.headers.get("Content-Type"), answer.body);
    }
  }
}

/** Keeps a place up to date with a job until that ends. */
export async function follow(id, place, signal, onChange = () => {}) {
  for (let shown = ""; ; await pause(POLL_MS)) {
    const { body } = await call(`/page/jobs/${encodeURIComponent(id)}`, { signal });
    if (body !== shown) {
      await fill(place, (shown = body), signal);
      onChange();
    }
    if (!["queued", "running"].includes(place.firstElementChild.dataset.status)) return;
  }
}

/** Why the job that a place shows has failed, if it has. */
export const faultIn = (place) => JSON.parse(place.firstElementChild?.dataset.fault ?? "null");

/** The request once it is answered, or null if it broke off. Not `fetch`, which tells nothing of an upload's progress. */
function send(path, body, signal, status) {
  const bar = status.querySelector("progress");
  status.querySelector("span").textContent = "Uploading…";
  bar.hidden = false;
  const request = new XMLHttpRequest();
  request.open("POST", path);
  for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
  request.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / total);
  signal.addEventListener("abort", () => request.abort());
  request.send(body);
  return new Promise((resolve) => (request.onloadend = () => resolve(request.status ? request : null)));
}

/** Gigabytes should not be sent to learn that the token is wrong. */
export const checkToken = (signal, isClick = false) => call("/v1/jobs?limit=1", { signal, isClick });

/** Makes a job and gives its id. `check` throws if the files cannot be sent, and `status` shows the progress. */
export async function submit(kind, body, { signal, status, check }) {
  for (let tries = 0; tries < UPLOADS; tries++) {
    await checkToken(signal);
    await check();
    signal.throwIfAborted();
    const request = await send(`/v1/jobs?kind=${kind}`, body, signal, status);
    signal.throwIfAborted();
    if (request?.status === 202) return JSON.parse(request.responseText).id;
    if (request) throw refusal(request.status, request.getResponseHeader("Content-Type"), request.responseText);
  }
  throw new Error(`The upload broke off ${UPLOADS} times. Check the connection, and any proxy's limit on size.`);
}

/** A link cannot carry the token, so with one the file is fetched whole. Otherwise only its presence is checked. */
export async function download({ href, download: name }) {
  const readFile = (response) => (token ? response.blob() : response.body.cancel());
  const { body } = await call(href, { readFile, isClick: true });
  const saver = Object.assign(document.createElement("a"), { href: token ? URL.createObjectURL(body) : href, download: name });
  saver.click();
  if (token) setTimeout(() => URL.revokeObjectURL(saver.href), 60_000);
}
