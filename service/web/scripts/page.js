// The page's jobs: started, shown, cancelled and deleted. The server renders them, and `#ID` says which one is open.

import * as files from "./files.js";
import * as options from "./options.js";
import { call, checkToken, download, faultIn, follow } from "./service.js";
import { bringIntoView, copyOf, element, fill, keepingFocus, pause, takeOver, telling, withdraw } from "./view.js";

const LIST_MS = 2000;
const place = element("job");
const isComparison = () => !files.has("artifact") && files.has("baseline") && files.has("model");
const kind = () => (isComparison() ? "compare" : files.has("model") ? "verify" : "convert");
const reveal = () => place.scrollIntoView({ block: "start" });

let listQuery = ""; // Which page of the recent jobs is shown.
let startedJob = null; // The job that was made from the files and options as they are now.

async function showJobs(query = listQuery) {
  const list = element("jobs"), signal = takeOver(list);
  listQuery = query;
  for (; ; await pause(LIST_MS)) {
    await fill(list, (await call(`/page/jobs${query}`, { signal })).body, signal);
    if (!list.querySelector(".queued, .running")) return;
  }
}

/** Takes the open job off the page, and stops its upload. A job that was made stays among the recent ones. */
function closeJob() {
  if (location.hash) history.pushState(null, "", location.pathname);
  keepingFocus(place, () => place.replaceChildren());
  return takeOver(place);
}

/** Shows a template in the job's place while `work` runs, and leaves nothing there if that fails. */
async function occupy(template, signal, work) {
  keepingFocus(place, () => place.replaceChildren(copyOf(template)));
  reveal();
  try {
    await work();
  } catch (error) {
    if (!signal.aborted) place.replaceChildren();
    throw error;
  }
}

/** Marks the options or files that a failed job of this page's is about, and brings the first into view. */
function blame(fault) {
  const [control] = [options.blame(fault), files.blame(fault)].filter(Boolean);
  if (control) bringIntoView(control);
}

async function openJob() {
  withdraw("failure");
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
  if (location.hash.slice(1) === startedJob) blame(faultIn(place));
}

async function start(event) {
  event.preventDefault();
  withdraw("failure");
  const signal = closeJob();
  files.blame(null);
  await occupy("uploading", signal, async () => {
    await checkToken(signal, true);
    await options.validate(signal);
    await files.settle(signal);
    startedJob = await files.send(kind(), signal, place);
    listQuery = "";
    location.hash = startedJob;
  });
}

async function deleteJob(path, name) {
  if (!confirm(`Delete the job for ${name}, with its model and its report?`)) return;
  await call(path, { method: "DELETE", isClick: true }).catch((error) => {
    if (error.status !== 404) throw error;
  });
  if (location.hash && path.endsWith(location.hash.slice(1))) closeJob();
  await showJobs();
}

/** A job may have expired, or been deleted elsewhere, since it was shown. */
async function save(link) {
  await download(link).catch((error) => {
    if (error.status !== 404) throw error;
    closeJob();
    telling(showJobs)();
    throw new Error(`${link.download} is gone: its job has been deleted, or has expired. Send the files again.`);
  });
}

function restart() {
  files.clear();
  options.reset();
  element("new-files").focus();
}

async function onClick(event) {
  const { target } = event, { cancel, delete: deletion, name, jobs } = target.dataset;
  // The second click of a double click would repeat the first, or land on whatever took its button's place.
  if (event.detail > 1 && target.matches("button, a")) return event.preventDefault();
  if (target.id === "dismiss") withdraw();
  if (target.id === "stop") closeJob();
  if (target.id === "more") element("new-files").click();
  if (target.id === "restart") restart();
  if (target.matches("#jobs a") && target.hash === location.hash) reveal();
  if (cancel) await call(cancel, { method: "POST", isClick: true });
  if (deletion) await deleteJob(deletion, name);
  if (jobs !== undefined) await showJobs(jobs);
  if (target.matches(".downloads a")) {
    event.preventDefault();
    withdraw("failure");
    await save(target);
  }
}

async function onPick({ target }) {
  const picked = [...target.files];
  target.value = ""; // Or choosing the same file again would be no change.
  if (picked.length) await files.take(picked);
}

async function onDrop(event) {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  await files.take([...event.dataTransfer.files]);
}

function showForm() {
  const isReady = files.has("artifact") || isComparison();
  options.offerFor(kind(), files.has("baseline"));
  element("chosen").hidden = !files.has();
  element("options").hidden = !isReady;
  element("no-artifact").hidden = isReady;
}

element("files").addEventListener("sorted", showForm);
element("files").addEventListener("chosen", () => {
  withdraw("failure");
  closeJob();
  startedJob = null;
  files.blame(null);
  showForm();
  element("drop").scrollIntoView({ block: "nearest" });
});
element("new-files").addEventListener("change", telling(onPick));
element("options").addEventListener("change", telling(files.sortAgain));
element("options").addEventListener("submit", telling(start));
addEventListener("hashchange", telling(openJob));
addEventListener("click", telling(onClick));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", telling(onDrop));
options.reset();
telling(openJob)();
telling(showJobs)();
