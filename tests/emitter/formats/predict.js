// node predict.js FOLDER: reads a list of samples, each {name: [values, shape, dtype]}, and prints their results.
const fs = require("node:fs");
const tf = require("@tensorflow/tfjs");

const file = (name) => fs.readFileSync(`${process.argv[2]}/${name}`);
const mapValues = (object, f) => Object.fromEntries(Object.entries(object).map(([name, x]) => [name, f(x)]));

async function main() {
  const json = JSON.parse(file("model.json"));
  const weights = new Uint8Array(Buffer.concat(json.weightsManifest[0].paths.map(file))).buffer;
  const model = tf.loadGraphModelSync([json, weights]);
  const results = [];
  for (const sample of JSON.parse(fs.readFileSync(0))) {
    const outputs = await model.predictAsync(mapValues(sample, (x) => tf.tensor(...x)));
    results.push(mapValues(outputs, (x) => [Array.from(x.dataSync(), String), x.shape, x.dtype]));
  }
  console.log(JSON.stringify(results));
}

main();
