// Runs cases in onnxruntime-web in headless Chromium: `node run_in_browser.mjs CHROMIUM CASE_FOLDER...`.
// It runs in a folder where onnxruntime-web and playwright-core are installed. See cases.py for what a case holds.
import { readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { chromium } from "playwright-core";

// Playwright answers the page's requests itself, so nothing listens here.
const ORIGIN = "http://localhost";
const LIBRARY = "node_modules/onnxruntime-web/dist";

// This function runs in the page.
async function runCase(job) {
  const ort = await import("/ort.wasm.min.mjs");
  const arrays = { float16: Float16Array, float32: Float32Array, float64: Float64Array, int32: Int32Array };
  const tensor = ({ dtype, shape, hex }) => new ort.Tensor(dtype, new arrays[dtype](Uint8Array.fromHex(hex).buffer), shape);
  const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([key, x]) => [key, change(x)]));

  const session = await ort.InferenceSession.create("/model.onnx");
  const results = [];
  let state = {};
  for (const call of job.calls) {
    const outputs = await session.run({ ...mapValues(call, tensor), ...state }, job.outputs);
    state = mapValues(job.state, (source) => outputs[source]);
    // As text, since JSON has no NaN, infinity or 64-bit integer.
    results.push(mapValues(outputs, ({ dims, data }) => ({ shape: dims, values: Array.from(data, String) })));
  }
  await session.release();
  return results;
}

const [executablePath, ...folders] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage();
let model;
await page.route("**/*", (route) => {
  const name = basename(new URL(route.request().url()).pathname);
  if (!name) return route.fulfill({ contentType: "text/html", body: "<!doctype html>" });
  return route.fulfill({ path: name === "model.onnx" ? model : join(LIBRARY, name) });
});
await page.goto(ORIGIN);

for (const folder of folders) {
  model = join(folder, "model.onnx");
  const result = await page.evaluate(runCase, JSON.parse(readFileSync(join(folder, "job.json")))).then(
    (calls) => ({ calls }),
    (error) => ({ error: error.message }),
  );
  writeFileSync(join(folder, "result.json"), JSON.stringify(result));
}
await browser.close();
