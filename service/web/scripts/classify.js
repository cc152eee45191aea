// Asks the service which part of a request each file is. The rule is there, since the command and the hook share it.

import { call } from "./service.js";

const ZIP_END = "PK\x05\x06", ZIP64_END = "PK\x06\x06", ZIP_MEMBER = 0x02014b50, ZIP_TAIL_BYTES = 66_000, DEFLATED = 8;
const MOST_ARRAYS = 200, HEADER_BYTES = 1024;

const bytes = (file, start, end) => file.slice(start, end).arrayBuffer();
const letters = (buffer) => Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join("");

/** What the service needs to know of a file. */
export async function describe(file) {
  const start = letters(await bytes(file, 0, 16));
  const members = start.startsWith("PK\x03\x04") ? await membersOf(file) : [];
  const shapes = await shapesOf(file, members).catch(() => null);
  return { name: file.name, start, members: members.map(({ name }) => name), shapes };
}

/** For each description: its `part`, empty if the user must choose, any `fault`, and the `checkpoint` that it is a shard of. */
export async function sort(files, context = {}) {
  const request = { method: "POST", body: JSON.stringify({ files, ...context }), needsToken: false };
  return JSON.parse((await call("/page/parts", request)).body);
}

async function membersOf(file) {
  const tail = await bytes(file, -ZIP_TAIL_BYTES), text = letters(tail), view = new DataView(tail);
  const end = text.lastIndexOf(ZIP_END), end64 = text.lastIndexOf(ZIP64_END, end);
  if (end < 0 || end + 22 > text.length) return [];
  const offset = end - end64 === 76 ? Number(view.getBigUint64(end64 + 48, true)) : view.getUint32(end + 16, true);
  const directory = new DataView(await bytes(file, offset)), members = [];
  for (let at = 0; at + 46 <= directory.byteLength && directory.getUint32(at, true) === ZIP_MEMBER; ) {
    const [method, name, extra, comment] = [10, 28, 30, 32].map((field) => directory.getUint16(at + field, true));
    const spelled = new TextDecoder().decode(directory.buffer.slice(at + 46, at + 46 + name));
    members.push({ name: spelled, method, size: directory.getUint32(at + 20, true), at: directory.getUint32(at + 42, true) });
    at += 46 + name + extra + comment;
  }
  return members;
}

/** The shape of each array of an .npz or .npy, from NumPy's headers. It throws for any other file. */
async function shapesOf(file, members) {
  if (!members.length) return { arr_0: await shapeIn(file.stream()) };
  if (members.length > MOST_ARRAYS) return null;
  const shapes = members.map(async ({ name, method, size, at }) => {
    const header = new DataView(await bytes(file, at, at + 30));
    const start = at + 30 + header.getUint16(26, true) + header.getUint16(28, true);
    const stored = file.slice(start, start + size).stream();
    const array = method === DEFLATED ? stored.pipeThrough(new DecompressionStream("deflate-raw")) : stored;
    return [name.replace(/\.npy$/, ""), await shapeIn(array)];
  });
  return Object.fromEntries(await Promise.all(shapes));
}

async function shapeIn(stream) {
  const reader = stream.getReader(), { value } = await reader.read();
  await reader.cancel();
  const [, sizes] = letters(value.slice(0, HEADER_BYTES)).match(/^\x93NUMPY.*?'shape': \((.*?)\)/s);
  return (sizes.match(/\d+/g) ?? []).map(Number);
}
