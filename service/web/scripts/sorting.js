// Tells from its content, or else its name, which part of a request a file is.

const ZIP_END = "PK\x05\x06", ZIP64_END = "PK\x06\x06", ZIP_MEMBER = 0x02014b50, ZIP_TAIL_BYTES = 66_000;

const bytes = (file, start, end) => file.slice(start, end).arrayBuffer();
const letters = (buffer) => Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join("");

/** The part, or for an .npz, which may be samples or weights, the names of its arrays. */
export async function identify(file) {
  const start = letters(await bytes(file, 0, 16));
  if (start.slice(4, 8) === "TFL3") return { part: "model" };
  if (start.slice(4, 9) === "\0\0\0\0{") return { part: "weights" }; // A .safetensors: 64 bits of length, then JSON.
  if (/\.(msgpack|index\.json)$/.test(file.name)) return { part: "weights" };
  if (/\.(json|jinja)$/.test(file.name)) return { part: "tokenizer" };
  if (start.startsWith("\x93NUMPY") || file.name.endsWith(".txt")) return { part: "samples" };
  if (start.startsWith("PK\x03\x04")) return { part: "samples", arrays: await arraysIn(file) };
  return { part: "artifact" }; // If it is not one, the service says what it is.
}

async function arraysIn(file) {
  const tail = await bytes(file, -ZIP_TAIL_BYTES), text = letters(tail), view = new DataView(tail);
  const end = text.lastIndexOf(ZIP_END), end64 = text.lastIndexOf(ZIP64_END, end);
  if (end < 0 || end + 22 > text.length) return [];
  const offset = end - end64 === 76 ? Number(view.getBigUint64(end64 + 48, true)) : view.getUint32(end + 16, true);
  const directory = new DataView(await bytes(file, offset)), names = [];
  for (let at = 0; at + 46 <= directory.byteLength && directory.getUint32(at, true) === ZIP_MEMBER; ) {
    const [name, extra, comment] = [28, 30, 32].map((field) => directory.getUint16(at + field, true));
    names.push(new TextDecoder().decode(directory.buffer.slice(at + 46, at + 46 + name)).replace(/\.npy$/, ""));
    at += 46 + name + extra + comment;
  }
  return names;
}

/** Samples or weights, by an .npz's arrays and the names of each artifact's inputs. */
export function partOfArchive(arrays, signatures) {
  if (arrays.some((name) => /(^|\/)_METADATA$/.test(name))) return "weights"; // A zip of an Orbax checkpoint.
  if (arrays.some((name) => /^(arr_\d+$|expected_)/.test(name))) return "samples";
  // Parameters come before the data, so arrays that are all inputs, the last among them, are samples.
  const isSample = (inputs) => arrays.includes(inputs.at(-1)) && arrays.every((name) => inputs.includes(name));
  if (signatures.some(isSample)) return "samples";
  const isLeaf = (name) => signatures.flat().some((input) => `_${input}`.endsWith(`_${name}`));
  return arrays.some((name) => /[/.]/.test(name) || isLeaf(name)) ? "weights" : "samples";
}
