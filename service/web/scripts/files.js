// The files that were chosen, each with its part in the request, and each artifact with its inspection.

import * as options from "./options.js";
import { faultIn, follow, submit } from "./service.js";
import { describe, sort } from "./classify.js";
import { afterClick, bringIntoView, copyOf, element, keepingFocus, mark, takeOver, telling, write } from "./view.js";

const list = element("files");
const entries = new Map(); // By row: the file, its description, its checkpoint, the part that the user chose, and a job's refusal of it.

const rows = (part) => [...entries.keys()].filter((row) => !part || choice(row).value === part);
const choice = (row) => row.querySelector("select");
const fileOf = (row) => entries.get(row).file;
const inspection = (row) => row.querySelector(".inspection");
const note = (row) => row.querySelector(".fault");
const isModel = (part) => ["baseline", "model"].includes(part);
const isSameFile = (a, b) => a.lastModified === b.lastModified && a.size === b.size;
const announce = (name) => list.dispatchEvent(new Event(name));

export const has = (part) => rows(part).length > 0;

let lastChange = Promise.resolve();

/** Each change of the list waits for the service, and they must not overtake each other. */
function inTurn(change) {
  const done = lastChange.then(change);
  lastChange = done.catch(() => {});
  return done;
}

/** Takes in files. One replaces an earlier file of its name, and a checkpoint an earlier checkpoint, with a notice. */
export const take = (files) => inTurn(() => takeNow(files));

async function takeNow(files) {
  const descriptions = await Promise.all(files.map((file) => describe(file).catch(() => unreadable(file))));
  const found = (await sort(descriptions))
    .map((sorted, at) => ({ file: files[at], description: descriptions[at], ...sorted }))
    .filter(({ part }) => part !== "hidden");
  const earlier = rows(), notices = [];
  for (const each of found) {
    const replaced = await replacedBy(each, earlier.filter((row) => entries.has(row)));
    const namesake = replaced.find((row) => fileOf(row).name === each.file.name), chosen = entries.get(namesake)?.chosen;
    for (const row of replaced) {
      notices.push(`${each.file.name} replaced ${row === namesake ? "the file of that name" : fileOf(row).name}.`);
      remove(row);
    }
    add(each, chosen);
  }
  element("files-notice").textContent = notices.join(" ");
  announce("chosen");
  await sortNow();
}

/** An old and a new model often have the same name, so a model replaces only itself, or the new one of two. */
async function replacedBy({ file, part, fault, checkpoint }, earlier) {
  const namesakes = earlier.filter((row) => fileOf(row).name === file.name);
  if (isModel(part)) {
    for (const row of namesakes) {
      if (isSameFile(fileOf(row), file) || (await isStale(fileOf(row)))) return [row];
    }
    return has("baseline") ? earlier.filter((row) => choice(row).value === "model") : [];
  }
  const isRival = (row) => part === "weights" && !fault && choice(row).value === part && entries.get(row).checkpoint !== checkpoint;
  return earlier.filter((row) => namesakes.includes(row) || isRival(row));
}

export function clear() {
  rows().forEach(remove);
  element("files-notice").replaceChildren();
  announce("chosen");
}

function unreadable(file) {
  throw new Error(`${file.name} cannot be read. If it is a folder, choose the files in it.`);
}

function add({ file, part, description, checkpoint }, chosen) {
  const row = copyOf("file-row");
  row.querySelector(".name").textContent = file.name;
  row.querySelector(".size").textContent = size(file.size);
  choice(row).value = chosen ?? part;
  choice(row).ariaLabel = `What ${file.name} is`;
  entries.set(row, { file, description, checkpoint, chosen });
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

/** What a file is, and whether it can be used, may depend on the others, the artifacts' inputs and the options. */
export const sortAgain = () => inTurn(sortNow);

async function sortNow() {
  const asked = [...entries], { format, gradient, task } = options.chosen();
  const inputs = rows("artifact").map((row) => row.querySelector("[data-inputs]")?.dataset.inputs);
  const signatures = inputs.every(Boolean) ? inputs.map((each) => JSON.parse(each)) : [];
  const isRefused = (row) => faultIn(inspection(row))?.code === "invalid_artifact";
  const files = asked.map(([row, { description, chosen }]) => ({ ...description, chosen, is_refused: isRefused(row) }));
  const answers = await sort(files, { signatures, format, gradient, task });
  await afterClick();
  asked.forEach(([row, entry], at) => {
    const { part, fault } = answers[at];
    if (!entry.chosen) choice(row).value = part;
    mark(choice(row), note(row), fault ? `${part === "unused" ? "Not used. " : ""}${fault}` : entry.refusal ?? "");
  });
  const unused = rows("unused").map((row) => fileOf(row).name).join(", "), count = rows("artifact").length;
  const several = count > 1 ? `The ${count} artifacts become the signatures of one model. Remove any that is not for it.` : "";
  element("left-out").textContent = `${several} ${unused ? `Not used: ${unused}.` : ""}`.trim();
  announce("sorted");
}

/** Marks the files of a job's fault, and no others. Gives the control to bring into view. */
export function blame(fault) {
  const blamed = rows().filter((row) => fault?.files.includes(fileOf(row).name));
  for (const [row, entry] of entries) {
    if (blamed.includes(row) || entry.refusal) mark(choice(row), note(row), (entry.refusal = blamed.includes(row) ? fault.detail : ""));
  }
  const isLacking = !blamed.length && ["invalid_samples", "invalid_tokenizer"].includes(fault?.code);
  mark(element("more"), element("files-fault"), isLacking ? fault.detail : "");
  return isLacking ? element("more") : blamed.map(choice)[0];
}

function inspect(row) {
  const place = inspection(row), signal = takeOver(place);
  keepingFocus(place, () => place.replaceChildren());
  if (choice(row).value !== "artifact") return;
  place.append(copyOf("inspecting"));
  entries.get(row).inspected = upload("inspect", [row], {}, signal, place)
    .then((id) => follow(id, place, signal))
    .then(sortAgain)
    .catch((error) => {
      if (signal.aborted) return;
      place.replaceChildren(copyOf("not-inspected"));
      write(place.querySelector("span"), error.message);
    });
}

/** Waits until it is known what each file is, which the inspections may decide. Throws if the user must say. */
export async function settle(signal) {
  await lastChange;
  if (rows().length > 1) await Promise.all(rows().map((row) => entries.get(row).inspected));
  signal.throwIfAborted();
  const undecided = rows().filter((row) => !choice(row).value), names = undecided.map((row) => fileOf(row).name).join(", ");
  if (!names) return;
  bringIntoView(choice(undecided[0]));
  throw new Error(`It is not clear what these files are for: ${names}. Choose beside each what it is, or remove it.`);
}

/** Sends the files that are used, with the options, and gives the job's id. */
export const send = (kind, signal, status) =>
  upload(kind, rows().filter((row) => choice(row).value !== "unused"), options.chosen(), signal, status);

async function upload(kind, chosen, fields, signal, status) {
  const total = chosen.reduce((sum, row) => sum + fileOf(row).size, 0), limit = Number(list.dataset.limit);
  // A browser takes the service's early refusal of a large upload for a broken connection.
  if (total > limit) throw new Error(`The files have ${size(total)}, and this service takes ${size(limit)}. Raise JAX2TFLITE_UPLOAD_BYTES.`);
  const body = new FormData();
  for (const field of Object.entries(fields)) body.append(...field);
  for (const row of chosen) body.append(choice(row).value, fileOf(row));
  return submit(kind, body, { signal, status, check: () => checkUnchanged(chosen.map(fileOf)) });
}

/** A browser refuses to read a file that has changed since it was chosen. */
const isStale = (file) => file.slice(0, 1).arrayBuffer().then(() => false, () => true);

async function checkUnchanged(sent) {
  const stale = await Promise.all(sent.map(isStale));
  const names = sent.filter((_, at) => stale[at]).map((file) => file.name).join(", ");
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
    const neighbour = row.nextElementSibling ?? row.previousElementSibling;
    remove(row);
    element("files-notice").replaceChildren();
    (neighbour?.querySelector(".remove") ?? element("new-files")).focus();
    announce("chosen");
    return sortAgain();
  }
}));
