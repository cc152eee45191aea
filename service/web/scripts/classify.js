// Asks the service which part of a request each file is. The rule is there, since the command and the hook share it.

import { call } from "./service.js";

const ZIP_END = "PK\x05\x06", ZIP64_END = "PK\x06\x06", ZIP_MEMBER = 0x02014b50, ZIP_TAIL_BYTES = 66_000;

const bytes = (file, start, end) => file.slice(start, end).arrayBuffer();
const letters = (buffer) => Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join("");

/** What the service needs to know of a file. */
export async function describe(file) {
  const start = letters(await bytes(file, 0, 16));
  return { name: file.name, start, members: start.startsWith("PK\x03\x04") ? await membersOf(file) : [] };
}

/** For each description, its `part`, which is empty if the user must choose, and the `checkpoint` that it is a shard of. */
export async function sort(files, signatures = [], signal = undefined) {
  const request = { method: "POST", body: JSON.stringify({ files, signatures }), signal, needsToken: false };
  return JSON.parse((await call("/page/parts", request)).body);
}

async function membersOf(file) {
  const tail = await bytes(file, -ZIP_TAIL_BYTES), text = letters(tail), view = new DataView(tail);
  const end = text.lastIndexOf(ZIP_END), end64 = text.lastIndexOf(ZIP64_END, end);
  if (end < 0 || end + 22 > text.length) return [];
  const offset = end - end64 === 76 ? Number(view.getBigUint64(end64 + 48, true)) : view.getUint32(end + 16, true);
  const directory = new DataView(await bytes(file, offset)), names = [];
  for (let at = 0; at + 46 <= directory.byteLength && directory.getUint32(at, true) === ZIP_MEMBER; ) {
    const [name, extra, comment] = [28, 30, 32].map((field) => directory.getUint16(at + field, true));
    names.push(new TextDecoder().decode(directory.buffer.slice(at + 46, at + 46 + name)));
    at += 46 + name + extra + comment;
  }
  return names;
}
