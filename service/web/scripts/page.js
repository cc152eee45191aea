// The page's jobs: started, shown, cancelled and deleted. The server renders them, and `#ID` says which one is open.

import * as files from "./files.js";
import * as options from "./options.js";
import { call, follow, isGuarded } from "./service.js";
import { takeOver, copyOf, element, fill, pause, telling, withdraw } from "./view.js";

const LIST_MS = 2000;
const place = element("job");
const kind = () => (files.has("model") ? "verify" : "convert");
const reveal = () => place.scrollIntoView({ block: "start" });

async function showJobs(query = "") {
  const list = element("jobs"), signal = takeOver(list);
  for (; ; await pause(LIST_MS)) {
    await fill(list, (await call(`/page/jobs${query}`, { signal })).body, signal);
    if (!list.querySelector(".queued, .running")) return;
  }
}

/** Takes the open job off the page, and stops its upload. A job that was made stays among the recent ones. */
function closeJob() {
  if (location.hash) history.pushState(null, "", location.pathname);
  place.replaceChildren();
  return takeOver(place);
}

/** Shows a template in the job's place while `work` runs, and leaves nothing there if that fails. */
async function occupy(template, signal, work) {
  place.replaceChildren(copyOf(template));
  reveal();
  try {
    await work();
  } catch (error) {
    if (!signal.aborted) place.replaceChildren();
    throw error;
  }
}

async function openJob() {
  if (!location.hash) return closeJob();
  const signal = takeOver(place);
  let status;
  function onChange() {
    if (status === place.firstElementChild.dataset.status) return;
    status = place.firstElementChild.dataset.status;
    if (place.getBoundingClientRect().top < innerHeight) reveal(); // Not if the user has scrolled back up.
    telling(showJobs)();
  }
  await occupy("opening", signal, () => follow(location.hash.slice(1), place, signal, onChange));
}

async function start(event) {
  event.preventDefault();
  withdraw("failure");
  const signal = closeJob();
  await occupy("uploading", signal, async () => {
    location.hash = await files.send(kind(), options.chosen(), signal, place.querySelector("progress"));
  });
}

async function deleteJob(path, name) {
  if (!confirm(`Delete the job for ${name}, with its model and its report?`)) return;
  await call(path, { method: "DELETE" }).catch((error) => {
    if (error.status !== 404) throw error;
  });
  if (location.hash && path.endsWith(location.hash.slice(1))) closeJob();
  await showJobs();
}

/** A link cannot carry the token, so the file is fetched first. */
async function download(link) {
  const { body } = await call(link.href, { isFile: true });
  const saver = Object.assign(document.createElement("a"), { href: URL.createObjectURL(body), download: link.download });
  saver.click();
  setTimeout(() => URL.revokeObjectURL(saver.href), 60_000);
}

async function onClick(event) {
  const { target } = event, { cancel, delete: deletion, name, jobs } = target.dataset;
  // The second click of a double click would repeat the first, or land on whatever took its button's place.
  if (event.detail > 1 && target.matches("button, a")) return event.preventDefault();
  if (target.id === "dismiss") withdraw();
  if (target.id === "stop") closeJob();
  if (target.id === "more") element("more-files").click();
  if (target.matches("#jobs a") && target.hash === location.hash) reveal();
  if (cancel) await call(cancel, { method: "POST" });
  if (deletion) await deleteJob(deletion, name);
  if (jobs !== undefined) await showJobs(jobs);
  if (isGuarded && target.matches("a[download]")) {
    event.preventDefault();
    await download(target);
  }
}

async function onPick({ target }) {
  const picked = [...target.files];
  target.value = ""; // Or choosing the same file again would be no change.
  if (picked.length) await files.take(picked, { more: target.id === "more-files" });
}

async function onDrop(event) {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  await files.take([...event.dataTransfer.files]);
}

element("files").addEventListener("restart", options.reset);
element("files").addEventListener("chosen", () => {
  withdraw("failure");
  closeJob();
  options.offerFor(kind());
  element("chosen").hidden = !files.has();
  element("options").hidden = !files.has("artifact");
  element("no-artifact").hidden = files.has("artifact");
  element("drop").scrollIntoView({ block: "nearest" });
});
for (const id of ["new-files", "more-files"]) element(id).addEventListener("change", telling(onPick));
element("options").addEventListener("submit", telling(start));
addEventListener("hashchange", telling(openJob));
addEventListener("click", telling(onClick));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", telling(onDrop));
options.reset();
telling(openJob)();
telling(showJobs)();
