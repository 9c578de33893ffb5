"""Arrays in and arrays out: an ONNX file on an execution provider. Nothing here imports the compiler."""

import os
import sys

# ONNX Runtime's wheels report to Microsoft unless this is set before they load.
if "onnxruntime" not in sys.modules:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
