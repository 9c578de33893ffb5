"""Compiles the onnxscript formulas, so that a conversion need not: python -m scripts.compile_formulas"""

import hashlib
from pathlib import Path

import onnx

from mil2onnx.opsets import formulas
from mil2onnx.opsets.onnx_scripts import COMPILED_FORMULAS, is_script


def source_digest() -> str:
    return hashlib.sha256(Path(formulas.__file__).read_text(encoding="utf-8").encode()).hexdigest()


if __name__ == "__main__":
    functions = [each.to_function_proto() for each in vars(formulas).values() if is_script(each)]
    for node in (node for function in functions for node in function.node):
        node.ClearField("metadata_props")  # It has the path of the source.
    model = onnx.ModelProto(functions=functions, doc_string=source_digest())
    COMPILED_FORMULAS.write_bytes(model.SerializeToString(deterministic=True))
