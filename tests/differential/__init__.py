"""Converts seeded random models, runs them, and compares the results with NumPy and PyTorch in fp64.

`generation` makes a `case` from the `moves` of one of the `families`. The `interpreter` computes what it
should give, with each op's `reference`. The `worker` converts it and runs it in one of the `engines`,
`comparison` judges the results by what `rounding` allows, and `shrinking` cuts down a case that fails.
"""
