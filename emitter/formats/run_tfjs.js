// Runs an unpacked TF.js model on its CPU back end: node run_tfjs.js PACKAGES MODEL REQUEST RESULT
//
// PACKAGES is the folder whose node_modules holds @tensorflow/tfjs. REQUEST and RESULT are JSON files that hold a list
// of samples, each {name: {dtype, shape, data}} with the data in base64. A run that throws gives {error} in RESULT.
"use strict";

const fs = require("node:fs");
const path = require("node:path");

const [packages, folder, request, result] = process.argv.slice(2);
const tf = require(path.resolve(packages, "node_modules/@tensorflow/tfjs"));
const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

const ownBuffer = (bytes) => new Uint8Array(bytes).buffer;
const mapValues = (object, f) => Object.fromEntries(Object.entries(object).map(([name, x]) => [name, f(x)]));

function decoded({ dtype, shape, data }) {
  return tf.tensor(new ARRAYS[dtype](ownBuffer(Buffer.from(data, "base64"))), shape, dtype);
}

function encoded(tensor) {
  const { dtype, shape } = tensor;
  return { dtype, shape, data: Buffer.from(ARRAYS[dtype].from(tensor.dataSync()).buffer).toString("base64") };
}

async function main() {
  await tf.setBackend("cpu");
  const json = JSON.parse(fs.readFileSync(path.join(folder, "model.json"), "utf8"));
  const shards = json.weightsManifest[0].paths.map((name) => fs.readFileSync(path.join(folder, name)));
  const model = tf.loadGraphModelSync([json, ownBuffer(Buffer.concat(shards))]);
  const predict = json.modelTopology.library?.function ? model.predictAsync : model.predict;
  const runs = [];
  for (const sample of JSON.parse(fs.readFileSync(request, "utf8"))) {
    try {
      runs.push({ outputs: mapValues(await predict.call(model, mapValues(sample, decoded)), encoded) });
    } catch (error) {
      runs.push({ error: error.message });
    }
  }
  fs.writeFileSync(result, JSON.stringify(runs));
}

main();
