// Talks to the service. A request waits while the service is unavailable or the token is wrong, and is then retried.

import { element, fill, pause, tell, withdraw } from "./view.js";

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

export const isGuarded = Boolean(token);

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
async function attempt(path, { method, body, signal, isFile }) {
  const limits = [signal, isFile ? null : AbortSignal.timeout(ANSWER_MS)].filter(Boolean);
  try {
    const response = await fetch(path, { method, body, headers: authorization(), signal: AbortSignal.any(limits) });
    return { response, body: await (isFile && response.ok ? response.blob() : response.text()) };
  } catch {
    signal?.throwIfAborted();
    return null;
  }
}

/** For requests that are safe to repeat. */
export async function call(path, { method = "GET", body, signal, isFile = false, needsToken = true } = {}) {
  for (;;) {
    const offered = token?.value, changed = tokenChanged.promise;
    const answer = await attempt(path, { method, body, signal, isFile });
    const status = answer?.response.status;
    if (!answer || PASSING.includes(status)) {
      tell("The service does not answer. Its jobs continue, and this page keeps trying.", "unavailable");
      await pause(RETRY_MS);
    } else if (status === 401 && token) {
      if (offered !== token.value) continue;
      token.ariaInvalid = "true";
      const cause = offered.trim() ? "That token is wrong." : "This service needs a token.";
      tell(`${cause} Enter one of its tokens at the top of the page.`, "token");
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

/** The request once it is answered, or null if it broke off. Not `fetch`, which tells nothing of an upload's progress. */
function send(path, body, signal, bar) {
  const request = new XMLHttpRequest();
  request.open("POST", path);
  for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
  request.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / total);
  signal.addEventListener("abort", () => request.abort());
  request.send(body);
  return new Promise((resolve) => (request.onloadend = () => resolve(request.status ? request : null)));
}

/** Makes a job and gives its id. `check` throws if the files cannot be sent. */
export async function submit(kind, body, { signal, bar, check }) {
  for (let tries = 0; tries < UPLOADS; tries++) {
    await call("/v1/jobs?limit=1", { signal }); // Gigabytes should not be sent to learn that the token is wrong.
    await check();
    signal.throwIfAborted();
    const request = await send(`/v1/jobs?kind=${kind}`, body, signal, bar);
    signal.throwIfAborted();
    if (request?.status === 202) return JSON.parse(request.responseText).id;
    if (request) throw refusal(request.status, request.getResponseHeader("Content-Type"), request.responseText);
  }
  throw new Error(`The upload broke off ${UPLOADS} times. Check the connection, and any proxy's limit on size.`);
}
