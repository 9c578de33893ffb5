"""Converts seeded random MIL programs, runs them in ONNX Runtime, and compares them with NumPy and PyTorch.

`generation` makes a `case` from the `moves`. The `interpreter` computes what it should give, with each op's
`reference`. The `worker` converts and runs it, `comparison` judges the results, and `shrinking` cuts down a
case that fails.
"""
