"""Compares the CUDA forecast with the placement that the real GPU wheel makes, on Linux with no GPU.

    python -m scripts.cuda_placement PYTHON MODEL.onnx...

PYTHON is that of an environment with onnxruntime-gpu. The script builds, with gcc, placeholder CUDA libraries
that report one device and allocate host memory. Nothing can be computed with them.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from mil2onnx.evaluation.placement import forecast_for
from mil2onnx.runtime.providers import cuda

WORKING = {
    "cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    "cudaGetDevice": "(int *device) { *device = 0; return 0; }",
    "cudaMalloc": "(void **place, size_t size) { *place = aligned_alloc(256, (size | 255) + 1); return 0; }",
    "cudaMallocHost": "(void **place, size_t size) { return cudaMalloc(place, size); }",
    "cudaMemcpy": "(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }",
}
PLACE = """
import json, sys, onnxruntime as ort
options = ort.SessionOptions()
options.log_severity_level = 3
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
session = ort.InferenceSession(sys.argv[1], options, ["CUDAExecutionProvider"], enable_fallback=0)
assert "CUDAExecutionProvider" in session.get_providers()
groups = session.get_provider_graph_assignment_info()
print(json.dumps([[each.ep_name, node.op_type] for each in groups for node in each.get_nodes()]))
"""


def output(*command: str | Path, **environment: str) -> str:
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def build_placeholders(python: str, folder: Path) -> None:
    package = Path(output(python, "-c", "import onnxruntime; print(onnxruntime.__file__)").strip()).parent
    provider = package / "capi/libonnxruntime_providers_cuda.so"
    wanted = re.findall(r" U (_*cu\w+)(?:@(\S+))?", output("nm", "-D", provider))
    for library in re.findall(r"\[(libcu\S+)\]", output("readelf", "-d", provider)):
        names = {name for name, version in wanted if (version or "libcuda.so.1") == library}
        bodies = WORKING if "cudart" in library else {}
        source = "#include <stdlib.h>\n#include <string.h>\n" + "".join(
            f"long {name}{bodies.get(name, '() { return 0; }')}\n"
            for name in [*bodies, *sorted(names - set(bodies))]
        )
        (folder / "stub.c").write_text(source)
        version = [] if library == "libcuda.so.1" else ["-Wl,--default-symver"]
        output(
            "gcc",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{library}",
            *version,
            "-o",
            folder / library,
            folder / "stub.c",
        )


def main(python: str, *models: str) -> int:
    differing = 0
    with tempfile.TemporaryDirectory() as folder:
        build_placeholders(python, Path(folder))
        for model in models:
            placed = json.loads(output(python, "-c", PLACE, model, LD_LIBRARY_PATH=folder))
            real = Counter(op for provider, op in placed if not provider.startswith("CUDA"))
            expected = Counter(
                node.op
                for node in forecast_for(onnx.load(model, load_external_data=False), cuda.PROVIDER).cpu_nodes
            )
            differing += real != expected
            verdict = "as forecast" if real == expected else f"but the forecast is {dict(expected)}"
            print(f"{model}: {len(placed)} nodes; on the CPU {dict(real) or 'none'}, {verdict}")
    return min(differing, 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[2:] else __doc__)
