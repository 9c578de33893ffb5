"""What this machine's processor is slow at."""

import importlib

import numpy as np


def has_slow_int8_products() -> bool:
    """With AVX-512 but no VNNI, MatMulNBits takes twice as long over many rows in 8 bits as in fp32."""
    core = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    features = getattr(importlib.import_module(f"{core}._multiarray_umath"), "__cpu_features__", {})
    return bool(features.get("AVX512F") and not features.get("AVX512VNNI"))
