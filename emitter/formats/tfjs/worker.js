// Runs an unpacked TF.js model on the CPU back end, for `runtime.py`, in a process that may crash or hang without harm.
//
// Each line of its input is a request in JSON, and each line of its output an answer. A tensor is {dtype, shape, data},
// with the data in base64.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const readline = require("node:readline");
const { Worker } = require("node:worker_threads");

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

// A running model never yields to a timer, so another thread keeps the time.
const WATCHDOG = `
  let timer;
  require("node:worker_threads").parentPort.on("message", (seconds) => {
    clearTimeout(timer);
    if (seconds) timer = setTimeout(() => {
      require("node:fs").writeSync(2, "Timeout (" + seconds + " s)!");
      process.kill(process.pid, "SIGKILL");
    }, seconds * 1000);
  });`;

const ownBuffer = (bytes) => new Uint8Array(bytes).buffer;
const mapValues = (object, f) => Object.fromEntries(Object.entries(object).map(([name, x]) => [name, f(x)]));

function load(tf, folder) {
  const json = JSON.parse(fs.readFileSync(path.join(folder, "model.json"), "utf8"));
  const shards = json.weightsManifest[0].paths.map((name) => fs.readFileSync(path.join(folder, name)));
  const model = tf.loadGraphModelSync([json, ownBuffer(Buffer.concat(shards))]);
  const hasControlFlow = json.modelTopology.library?.function;
  return (inputs) => (hasControlFlow ? model.predictAsync(inputs) : model.predict(inputs));
}

function decoded(tf, { dtype, shape, data }) {
  return tf.tensor(new ARRAYS[dtype](ownBuffer(Buffer.from(data, "base64"))), shape, dtype);
}

function encoded(tensor) {
  const { dtype, shape } = tensor;
  return { dtype, shape, data: Buffer.from(ARRAYS[dtype].from(tensor.dataSync()).buffer).toString("base64") };
}

async function main(name) {
  const tf = require(name);
  const watchdog = new Worker(WATCHDOG, { eval: true });
  watchdog.unref();
  await tf.setBackend("cpu");
  console.log(JSON.stringify({ version: `${tf.version_core} under Node ${process.versions.node}` }));
  let predict;
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const request = JSON.parse(line);
    watchdog.postMessage(request.seconds);
    try {
      predict ??= load(tf, request.model);
      const outputs = await predict(mapValues(request.inputs, (x) => decoded(tf, x)));
      console.log(JSON.stringify({ outputs: mapValues(outputs, encoded) }));
    } catch (error) {
      console.log(JSON.stringify({ error: error.message }));
    }
    watchdog.postMessage(0);
  }
}

main(process.argv[2]).catch((error) => {
  console.error(error.message.split("\n")[0]);
  process.exit(1);
});
