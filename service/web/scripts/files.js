// The files that were chosen, each with its part in the request, and each artifact with its inspection.

import { follow, submit } from "./service.js";
import { identify, partOfArchive } from "./sorting.js";
import { claim, copyOf, element, telling, write } from "./view.js";

const list = element("files");
const entries = new Map(); // By row: the file, and the names of an .npz's arrays until the user says what it is.

const rows = (part) => [...entries.keys()].filter((row) => !part || choice(row).value === part);
const choice = (row) => row.querySelector("select");
const fileOf = (row) => entries.get(row).file;
const inspection = (row) => row.querySelector(".inspection");
const announce = (name) => list.dispatchEvent(new Event(name));

export const has = (part) => rows(part).length > 0;

/** Takes in files. Unless they are only `more`, a new artifact begins a new request, and `restart` is announced. */
export async function take(files, { more = false } = {}) {
  const found = await Promise.all(files.map(async (file) => ({ file, ...(await identify(file).catch(() => unreadable(file))) })));
  const namesake = ({ file }) => rows().find((row) => fileOf(row).name === file.name);
  const isNew = (each) => each.part === "artifact" && !entries.get(namesake(each))?.isStale;
  if (!more && has("artifact") && found.some(isNew)) {
    rows().forEach(remove);
    announce("restart");
  }
  for (const each of found) {
    const isShard = /-\d+-of-\d+\.|\.index\.json$/.test(each.file.name);
    const single = ["model", "weights"].includes(each.part) && !isShard ? rows(each.part) : [];
    const earlier = (row) => !found.some(({ file }) => file === fileOf(row));
    new Set([namesake(each), ...single].filter((row) => row && earlier(row))).forEach(remove);
    add(each);
  }
  sortArchives();
  announce("chosen");
}

function unreadable(file) {
  throw new Error(`${file.name} cannot be read. If it is a folder, choose the files in it.`);
}

function add({ file, part, arrays }) {
  const row = copyOf("file-row");
  row.querySelector(".name").textContent = file.name;
  row.querySelector(".size").textContent = size(file.size);
  choice(row).value = part;
  choice(row).ariaLabel = `What ${file.name} is`;
  entries.set(row, { file, arrays });
  list.append(row);
  inspect(row);
}

function remove(row) {
  claim(inspection(row));
  entries.delete(row);
  row.remove();
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 3);
  return power ? `${(bytes / 1000 ** power).toFixed(1)} ${" kMG"[power]}B` : `${bytes} bytes`;
}

function sortArchives() {
  const signatures = [...list.querySelectorAll("[data-inputs]")].map((each) => JSON.parse(each.dataset.inputs));
  for (const [row, { arrays }] of entries) if (arrays) choice(row).value = partOfArchive(arrays, signatures);
}

function inspect(row) {
  const place = inspection(row), signal = claim(place);
  place.replaceChildren();
  if (choice(row).value !== "artifact") return;
  place.append(copyOf("inspecting"));
  entries.get(row).inspected = upload("inspect", [row], new FormData(), signal, place.querySelector("progress"))
    .then((id) => follow(id, place, signal))
    .then(sortArchives, (error) => {
      if (signal.aborted) return;
      place.replaceChildren(copyOf("not-inspected"));
      write(place.querySelector("span"), error.message);
    });
}

/** Sends all the files with these options, and gives the job's id. */
export async function send(kind, options, signal, bar) {
  // What an .npz is depends on the inputs, which the inspections tell.
  if (rows().some((row) => entries.get(row).arrays)) await Promise.all(rows().map((row) => entries.get(row).inspected));
  signal.throwIfAborted();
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

list.addEventListener("change", ({ target }) => {
  const row = target.closest("#files > li");
  entries.get(row).arrays = undefined;
  inspect(row);
  announce("chosen");
});
list.addEventListener("click", telling(({ target, detail }) => {
  const row = target.closest("#files > li");
  if (target.matches(".again")) inspect(row);
  if (target.matches(".remove") && detail < 2) {
    remove(row);
    announce("chosen");
  }
}));
