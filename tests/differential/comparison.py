"""Judges each element of a result against those that rounding could give."""

import numpy as np

from tests.differential.reference import InvalidError
from tests.differential.rounding import RELATIVE_ERROR, SMALLEST, Rounding

_MOST_SAMPLES = 100
_MARGIN = 2  # A result may be this many times further from the exact one than any sample is.


class _Output:
    """How far each element of one output may be from its exact value."""

    def __init__(self, name, dtype, exact, actual):
        self.name, self._dtype, self._actual = name, dtype, actual
        self._exact = exact.astype(np.float64)
        self._allowed = np.zeros(exact.shape)
        if dtype in RELATIVE_ERROR:
            self._allowed += RELATIVE_ERROR[dtype] * np.abs(exact) + SMALLEST[dtype]
        self._may_be_undefined = np.zeros(exact.shape, bool)  # As is the root of a number close to 0.
        self._size_is_a_tie = False

    def widen(self, sample):
        if sample.shape == self._exact.shape:
            self._may_be_undefined |= ~np.isfinite(sample)
            distance = np.where(np.isfinite(sample), np.abs(sample - self._exact), 0)
            self._allowed = np.maximum(self._allowed, _MARGIN * distance)
        elif sample.shape == self._actual.shape:
            self._size_is_a_tie = True

    def fault(self):
        actual, exact = self._actual, self._exact
        if self._size_is_a_tie:
            return None
        if (actual.dtype, actual.shape) != (self._dtype.numpy, exact.shape):
            wanted = f"{self._dtype.numpy}{list(exact.shape)}"
            return f"{self.name} is {actual.dtype}{list(actual.shape)}, not {wanted}"
        is_right = (np.abs(actual - exact) <= self._allowed) | (self._may_be_undefined & ~np.isfinite(actual))
        if is_right.all():
            return None
        first = tuple(np.argwhere(~is_right)[0].tolist())
        wanted = f"{exact[first]:.7g} within {self._allowed[first]:.2g}"
        share = f"{np.count_nonzero(~is_right)} of {actual.size} are wrong"
        return f"{self.name}{list(first)} is {actual[first]}, not {wanted} ({share})"


def wrong_value(case, run, results):
    """Describes the first wrong output of a run, if there is one."""
    exact, rounding = case.onnx_outputs(case.exact[run]), Rounding(case)
    outputs = [
        _Output(name, case.onnx_dtype(name), exact[name], actual)
        for name, actual in zip(case.outputs, results, strict=True)
    ]
    # More samples only ever allow more, so a right result usually needs one or two.
    for _ in range(_MOST_SAMPLES):
        outputs = [output for output in outputs if output.fault()]
        if not outputs:
            return None
        try:
            sample = case.onnx_outputs(case.interpret(run, rounding))
        except InvalidError:
            continue
        for output in outputs:
            output.widen(sample[output.name])
    return next(filter(None, (output.fault() for output in outputs)), None)


def may_fail_by_rounding(case):
    """Whether a tie that falls the other way can make an op invalid, or give a size that is not declared."""
    rounding = Rounding(case)
    for run in case.runs * _MOST_SAMPLES:
        try:
            shapes = case.interpret(run, rounding).shapes
        except InvalidError:
            return True
        if any(not seen <= case.shapes[name] for name, seen in shapes.items()):
            return True
    return False
