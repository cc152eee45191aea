// The server renders everything. This sends files, adds the token, and puts what comes back in its place.

const POLL_MS = 250;
const element = (id) => document.getElementById(id);
const form = element("request");
const token = element("token");
const turns = new Map();

function tell(text) {
  element("message").textContent = text;
  element("message").hidden = !text;
}

/** Wraps a handler, so that its failure is shown on the page. */
const told = (handler) => (event) => handler(event).catch((error) => tell(error.message));

async function call(path, request = {}) {
  const headers = token?.value.trim() ? { Authorization: `Bearer ${token.value.trim()}` } : {};
  const response = await fetch(path, { ...request, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("Enter one of this service's tokens, at the top of the page.");
  const isProblem = response.headers.get("Content-Type") === "application/problem+json";
  throw new Error(isProblem ? (await response.json()).detail : `The server answered ${response.status}.`);
}

/** Gives a place to new work, and returns a test of whether it still has it: a slow answer must not replace a newer. */
function claim(place) {
  const turn = Symbol();
  turns.set(place, turn);
  return () => turns.get(place) === turn;
}

async function showJobs(query = "") {
  const isCurrent = claim("jobs");
  const html = await (await call(`/page/jobs${query}`)).text();
  if (isCurrent()) element("jobs").innerHTML = html;
}

async function follow(id, place) {
  const isCurrent = claim(place);
  for (let shown = ""; ; await new Promise((resume) => setTimeout(resume, POLL_MS))) {
    const html = await (await call(`/page/jobs/${encodeURIComponent(id)}`)).text();
    if (!isCurrent()) return;
    if (html !== shown) element(place).innerHTML = shown = html;
    if (!["queued", "running"].includes(element(place).firstElementChild.dataset.status)) return showJobs();
  }
}

/** The new job's id, or null if newer work took its place during the upload. */
async function submit(kind, body, place) {
  const isCurrent = claim(place);
  tell("");
  element(place).textContent = "Uploading…";
  try {
    const job = await (await call(`/v1/jobs?kind=${kind}`, { method: "POST", body })).json();
    return isCurrent() ? job.id : null;
  } finally {
    if (isCurrent()) element(place).textContent = "";
  }
}

async function inspect() {
  const files = [...element("artifact").files];
  if (!files.length) return;
  element("chosen").textContent = files.map((file) => file.name).join(", ");
  element("choices").hidden = false;
  const body = new FormData();
  body.append("artifact", files[0]);
  const id = await submit("inspect", body, "inspection");
  if (id) await follow(id, "inspection");
}

async function start(event) {
  event.preventDefault();
  const body = new FormData(form);
  const kind = element("model").files.length ? "verify" : "convert";
  if (kind === "convert") body.delete("model");
  const id = await submit(kind, body, "job");
  if (id) location.hash = id;
}

async function showChosenJob() {
  claim("job");
  element("job").textContent = "";
  if (!location.hash) return;
  await follow(location.hash.slice(1), "job");
  element("job").scrollIntoView({ block: "start" });
}

/** A link cannot carry the token, so the file is fetched first. */
async function download(link) {
  const response = await call(link.href);
  const named = /filename\*=UTF-8''(.*)/.exec(response.headers.get("Content-Disposition"));
  const saver = document.createElement("a");
  saver.href = URL.createObjectURL(await response.blob());
  saver.download = named ? decodeURIComponent(named[1]) : link.download;
  saver.click();
  setTimeout(() => URL.revokeObjectURL(saver.href), 60_000);
}

async function onClick(event) {
  const { cancel, jobs } = event.target.dataset;
  if (cancel) await call(cancel, { method: "DELETE" });
  if (jobs !== undefined) await showJobs(jobs);
  if (token && event.target.matches("a[download]")) {
    event.preventDefault();
    await download(event.target);
  }
}

async function onDrop(event) {
  if (event.target.matches(".files input")) return;
  event.preventDefault();
  element("artifact").files = event.dataTransfer.files;
  await inspect();
}

async function refresh() {
  tell("");
  if (token) sessionStorage.setItem("token", token.value);
  await Promise.all([showJobs(), showChosenJob(), element("inspection").firstElementChild ? null : inspect()]);
}

if (token) token.value = sessionStorage.getItem("token") ?? "";
token?.addEventListener("change", told(refresh));
element("artifact").addEventListener("change", told(inspect));
element("model").addEventListener("change", (event) => {
  element("start").textContent = event.target.files.length ? "Verify" : "Convert";
});
form.addEventListener("submit", told(start));
addEventListener("hashchange", told(showChosenJob));
addEventListener("click", told(onClick));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", told(onDrop));
told(refresh)();
