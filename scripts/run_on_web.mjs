// Runs each model of a job in onnxruntime-web, and writes its outputs beside it. check_downstream.py starts it.
import { readFileSync, writeFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const ARRAYS = { float16: Uint16Array, float32: Float32Array, float64: Float64Array, int32: Int32Array };
ort.env.wasm.numThreads = 1;

for (const name of process.argv.slice(2)) {
  const session = await ort.InferenceSession.create(readFileSync(`${name}.onnx`));
  const given = JSON.parse(readFileSync(`${name}.inputs.json`));
  const feeds = {};
  for (const key of session.inputNames) {
    const { dtype, shape, bytes } = given[key];
    feeds[key] = new ort.Tensor(dtype, new ARRAYS[dtype](Uint8Array.from(bytes).buffer), shape);
  }
  const outputs = Object.entries(await session.run(feeds)).map(([key, { dims, data }]) => [
    key,
    { shape: dims, values: Array.from(data, String) },
  ]);
  writeFileSync(`${name}.outputs.json`, JSON.stringify(Object.fromEntries(outputs)));
}
console.log(ort.env.versions.web);
