"""Convert Apple Core ML programs to ONNX, and run them."""

import pkgutil

# In a checkout, `opsets` and `cli` lie beside this folder, where only the installed package finds them.
__path__ = pkgutil.extend_path(__path__, __name__)

from mil2onnx.errors import Mil2OnnxError
