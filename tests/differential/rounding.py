"""Disturbs the exact computation as much as rounding may, to show which results a right model can give.

The noise is carried through the rest of the program. So it grows where sums cancel, and it flips a
comparison, a floor or a ranking that is close to a tie. Elsewhere it stays within a few roundings.
"""

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.ranges import LONG
from tests.differential.tails import sensitive_values

# The largest relative error of one op. That of fp32 leaves room for long sums and for polynomial kernels.
RELATIVE_ERROR = {DType.fp16: 2.0**-10, DType.fp32: 2.0**-18}
# A long sum in fp32 may drift as far as one of 4,096 terms can, whatever its length. A running sum may not.
_DRIFT = 2.0**-13
SMALLEST = {DType.fp16: 2.0**-24, DType.fp32: 2.0**-126}
_MASKED_IN_FP16 = -65504  # docs/reference/providers.md: in fp16, masks below this are not told apart.

_EXACT = """abs argsort band_part ceil clip concat const constexpr_lut_to_dense constexpr_sparse_to_dense crop
    depth_to_space equal expand_dims fill fill_like flatten2d floor gather gather_along_axis gather_nd greater
    greater_equal identity less less_equal max_pool maximum minimum non_zero not_equal one_hot pad
    pixel_shuffle pixel_unshuffle range_1d reduce_argmax reduce_argmin reduce_max reduce_min relu relu6
    reshape reverse reverse_sequence round select shape sign slice_by_index slice_by_size slice_update
    sliding_windows space_to_depth split squeeze stack threshold thresholded_relu tile topk transpose
    upsample_nearest_neighbor"""
EXACT = frozenset(_EXACT.split())
# IEEE 754 rounds these once, so a result that the type can hold is exact.
ROUNDED_ONCE = frozenset({"add", "cast", "mul", "real_div", "square", "sub"})
_SUMS = ("cumsum", "reduce_mean", "reduce_sum")
_DRIFTING = """avg_pool conv instance_norm l2_norm l2_pool layer_norm linear matmul reduce_l1_norm
    reduce_l2_norm reduce_log_sum reduce_log_sum_exp reduce_mean reduce_sum reduce_sum_square
    scaled_dot_product_attention softmax"""
DRIFTING = frozenset(_DRIFTING.split())
# The kernels of these have an absolute error, which does not shrink with the result.
_APPROXIMATED = (
    "elu erf gelu lstm resize_bilinear rnn scaled_tanh sigmoid silu softplus tanh upsample_bilinear"
)
APPROXIMATED = frozenset(_APPROXIMATED.split())
# These may not have it where `tails` finds that it would be magnified.
_CURVES = ("erf", "scaled_tanh", "sigmoid", "softplus", "tanh")
_FINEST_IN_FP16 = 1e-7  # In fp16 they keep an error of about the step between its smallest numbers.
# WGSL promises no more of a GPU's inverse trigonometric functions than about this.
_COARSE_IN_WGSL, _WGSL_ERROR = ("acos", "asin", "atan"), 2.0**-13


class Rounding:
    def __init__(self, case):
        self._keeps_fp16, self._has_long_sums = case.keeps_fp16, case.ranges == LONG
        self._is_on_webgpu = case.engine == "webgpu"
        self._sensitive = sensitive_values(case.body)
        self._random = np.random.default_rng(0)

    def operand(self, op, array, dtype):
        """An op of several steps gives the exact result for operands that are slightly off."""
        # A negative number has no power with an exponent that is slightly off.
        if op in EXACT or op in ROUNDED_ONCE or op == "pow":
            return array
        dtype = self._computed_as(dtype)
        if op == "softmax" and dtype == DType.fp16 and self._random.random() < 0.5:
            array = np.maximum(array, _MASKED_IN_FP16)
        return array * (1 + self._noise(array, self._error(op, dtype)))

    def result(self, op, array, variable):
        if op in EXACT:
            return array
        dtype = self._computed_as(variable.type.dtype)
        error = self._error(op, dtype)
        if op in ROUNDED_ONCE:
            return np.where(array.astype(dtype.numpy) == array, array, self._disturbed(array, dtype, error))
        if op in _SUMS and array.size:
            # Terms may cancel exactly, which noise alone never makes them do.
            may_cancel = np.abs(array) < RELATIVE_ERROR[dtype] * np.abs(array).max()
            array = np.where(may_cancel & (self._random.random(array.shape) < 0.25), 0, array)
        if op not in APPROXIMATED:
            return self._disturbed(array, dtype, error)
        # Where such a kernel saturates it gives exactly 0 or 1, so results that differ slightly can tie.
        nearest = np.round(array)
        saturates = (np.abs(array - nearest) < error) & (self._random.random(array.shape) < 0.5)
        if op in _CURVES and variable.name in self._sensitive:
            array = array + self._noise(array, _FINEST_IN_FP16) if dtype == DType.fp16 else array
            return np.where(saturates & (nearest != 0), nearest, self._disturbed(array, dtype, error))
        return np.where(saturates, nearest, self._disturbed(array + self._noise(array, error), dtype, error))

    def _computed_as(self, dtype):
        return dtype if self._keeps_fp16 else DType.fp32

    def _error(self, op, dtype):
        if self._is_on_webgpu and op in _COARSE_IN_WGSL:
            return max(RELATIVE_ERROR[dtype], _WGSL_ERROR)
        return max(RELATIVE_ERROR[dtype], _DRIFT if self._has_long_sums and op in DRIFTING else 0)

    def _noise(self, array, error):
        return self._random.uniform(-error, error, array.shape)

    def _disturbed(self, array, dtype, error):
        # Tiny numbers lie on a grid, and the tiniest become 0.
        step = SMALLEST[dtype]
        steps = array * (1 + self._noise(array, error)) / step
        return np.floor(steps + self._random.random(array.shape)) * step
