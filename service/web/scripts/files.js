// The files that were chosen, each with its part in the request, and each artifact with its inspection.

import { follow, submit } from "./service.js";
import { describe, sort } from "./classify.js";
import { takeOver, copyOf, element, telling, write } from "./view.js";

const list = element("files");
const entries = new Map(); // By row: the file, its description, its checkpoint, and the part that the user chose.

const rows = (part) => [...entries.keys()].filter((row) => !part || choice(row).value === part);
const choice = (row) => row.querySelector("select");
const fileOf = (row) => entries.get(row).file;
const inspection = (row) => row.querySelector(".inspection");
const announce = (name) => list.dispatchEvent(new Event(name));

export const has = (part) => rows(part).length > 0;

let lastChange = Promise.resolve();

/** Each change of the list waits for the service, and they must not overtake each other. */
function inTurn(change) {
  const done = lastChange.then(change);
  lastChange = done.catch(() => {});
  return done;
}

/** Takes in files. Unless they are only `more`, a new artifact begins a new request, and `restart` is announced. */
export const take = (files, { more = false } = {}) => inTurn(() => takeNow(files, more));

async function takeNow(files, more) {
  const descriptions = await Promise.all(files.map((file) => describe(file).catch(() => unreadable(file))));
  const found = (await sort(descriptions))
    .map((sorted, at) => ({ file: files[at], description: descriptions[at], ...sorted }))
    .filter(({ part }) => part !== "skip");
  const namesake = ({ file }) => rows().find((row) => fileOf(row).name === file.name);
  const isNew = (each) => each.part === "artifact" && !entries.get(namesake(each))?.isStale;
  if (!more && has("artifact") && found.some(isNew)) {
    rows().forEach(remove);
    announce("restart");
  }
  for (const each of found) {
    const isRival = (row) => each.part === "model" || entries.get(row).checkpoint !== each.checkpoint;
    const single = ["model", "weights"].includes(each.part) ? rows(each.part).filter(isRival) : [];
    const earlier = (row) => !found.some(({ file }) => file === fileOf(row));
    new Set([namesake(each), ...single].filter((row) => row && earlier(row))).forEach(remove);
    add(each);
  }
  announce("chosen");
  await sortNow();
}

function unreadable(file) {
  throw new Error(`${file.name} cannot be read. If it is a folder, choose the files in it.`);
}

function add({ file, part, description, checkpoint }) {
  const row = copyOf("file-row");
  row.querySelector(".name").textContent = file.name;
  row.querySelector(".size").textContent = size(file.size);
  choice(row).value = part;
  choice(row).ariaLabel = `What ${file.name} is`;
  entries.set(row, { file, description, checkpoint });
  list.append(row);
  inspect(row);
}

function remove(row) {
  takeOver(inspection(row));
  entries.delete(row);
  row.remove();
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 3);
  return power ? `${(bytes / 1000 ** power).toFixed(1)} ${" kMG"[power]}B` : `${bytes} bytes`;
}

/** What a file is may depend on the others, and on the artifacts' inputs. */
const sortAgain = () => inTurn(sortNow);

async function sortNow() {
  const signatures = [...list.querySelectorAll("[data-inputs]")].map((each) => JSON.parse(each.dataset.inputs));
  const asked = [...entries];
  const answers = await sort(asked.map(([, { description, chosen }]) => ({ ...description, chosen })), signatures);
  asked.forEach(([row, entry], at) => {
    if (!entry.chosen) choice(row).value = answers[at].part === "skip" ? "" : answers[at].part;
  });
}

function inspect(row) {
  const place = inspection(row), signal = takeOver(place);
  place.replaceChildren();
  if (choice(row).value !== "artifact") return;
  place.append(copyOf("inspecting"));
  entries.get(row).inspected = upload("inspect", [row], new FormData(), signal, place.querySelector("progress"))
    .then((id) => follow(id, place, signal))
    .then(sortAgain)
    .catch((error) => {
      if (signal.aborted) return;
      place.replaceChildren(copyOf("not-inspected"));
      write(place.querySelector("span"), error.message);
    });
}

/** Sends all the files with these options, and gives the job's id. */
export async function send(kind, options, signal, bar) {
  const undecided = () => rows().filter((row) => !choice(row).value);
  await lastChange;
  // What an .npz is may depend on the inputs, which the inspections tell.
  if (undecided().length) await Promise.all(rows().map((row) => entries.get(row).inspected));
  signal.throwIfAborted();
  const names = undecided().map((row) => fileOf(row).name).join(", ");
  if (names) throw new Error(`These may be samples, weights or a second checkpoint: ${names}. Choose beside each what it is, or remove it.`);
  return upload(kind, rows(), options, signal, bar);
}

async function upload(kind, chosen, body, signal, bar) {
  const total = chosen.reduce((sum, row) => sum + fileOf(row).size, 0), limit = Number(list.dataset.limit);
  // A browser takes the service's early refusal of a large upload for a broken connection.
  if (total > limit) throw new Error(`The files have ${size(total)}, and this service takes ${size(limit)}. Raise JAX2TFLITE_UPLOAD_BYTES.`);
  for (const row of chosen) body.append(choice(row).value, fileOf(row));
  const sent = chosen.map((row) => entries.get(row));
  return submit(kind, body, { signal, bar, check: () => checkUnchanged(sent) });
}

/** A browser refuses to read a file that has changed since it was chosen. */
async function checkUnchanged(sent) {
  for (const entry of sent) entry.isStale = await entry.file.slice(0, 1).arrayBuffer().then(() => false, () => true);
  const names = sent.filter((entry) => entry.isStale).map((entry) => entry.file.name).join(", ");
  if (names) throw new Error(`Changed or moved on disk since it was chosen: ${names}. Choose it again; the rest is kept.`);
}

list.addEventListener("change", telling(({ target }) => {
  const row = target.closest("#files > li");
  entries.get(row).chosen = target.value;
  inspect(row);
  announce("chosen");
  return sortAgain();
}));
list.addEventListener("click", telling(({ target, detail }) => {
  const row = target.closest("#files > li");
  if (target.matches(".again")) inspect(row);
  if (target.matches(".remove") && detail < 2) {
    remove(row);
    announce("chosen");
    return sortAgain();
  }
}));
