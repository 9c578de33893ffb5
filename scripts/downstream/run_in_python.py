"""Runs cases in one runtime: `python run_in_python.py RUNTIME CASE_FOLDER...`.

It runs in an environment that has only NumPy and that runtime. See cases.py for what a folder holds.
"""

import json
import sys
from pathlib import Path

import numpy as np


def onnxruntime_runner(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feeds, names: session.run(names, feeds)


def openvino_runner(path):
    import openvino

    # By default it computes in a narrower type where the CPU has one.
    model = openvino.Core().compile_model(path, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})

    def run(feeds, names):
        outputs = model(feeds)
        return [outputs[name] for name in names]

    return run


def opencv_runner(path):
    import cv2

    net = cv2.dnn.readNetFromONNX(path)

    def run(feeds, names):
        for name, x in feeds.items():
            net.setInput(x, name)
        return net.forward(names)

    return run


RUNNERS = {"onnxruntime": onnxruntime_runner, "openvino": openvino_runner, "opencv": opencv_runner}


def read_array(described):
    return (
        np.frombuffer(bytes.fromhex(described["hex"]), described["dtype"]).reshape(described["shape"]).copy()
    )


def run_case(runtime, folder):
    job = json.loads((folder / "job.json").read_text())
    run, state, results = RUNNERS[runtime](str(folder / "model.onnx")), {}, []
    for call in job["calls"]:
        feeds = {name: read_array(x) for name, x in call.items()}
        outputs = dict(zip(job["outputs"], map(np.array, run(feeds | state, job["outputs"]))))
        state = {name: outputs[source] for name, source in job["state"].items()}
        results.append(
            {name: {"shape": y.shape, "values": y.ravel().tolist()} for name, y in outputs.items()}
        )
    return results


def main(runtime, *folders):
    for folder in map(Path, folders):
        try:
            result = {"calls": run_case(runtime, folder)}
        except Exception as error:
            result = {"error": str(error)}
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
