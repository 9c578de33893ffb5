"""VGGish's log-mel spectrogram, as Apple specifies it in SoundAnalysisPreprocessing.proto."""

import math

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Tensor
from mil2onnx.mil.program import VGGISH_RATE, VGGISH_SPECTROGRAM
from mil2onnx.mil.types import Array

from .builder import Builder
from .classic.values import as_result
from .registry import lowers

_SAMPLES, _WINDOW, _HOP, _FFT_LENGTH = 15600, 400, 160, 512
_FRAMES = 1 + (_SAMPLES - _WINDOW) // _HOP
_BANDS, _LOWEST_HZ, _HIGHEST_HZ = 64, 125, 7500
_LOG_OFFSET = 0.01


@lowers(VGGISH_SPECTROGRAM)
def vggish_spectrogram(b: Builder, samples: Tensor) -> Tensor:
    # The Fourier transform is a convolution, as few providers have ONNX's STFT.
    if samples.dtype.kind != "f":
        raise Mil2OnnxError(f"it takes samples as floats, and is given {samples}")
    dims.same(samples.size, _SAMPLES, "the numbers of samples that it is given and that it takes")
    signal = b.reshape(b.cast(samples, F32), [1, 1, _SAMPLES])
    parts = b.Conv(signal, _windowed_waves(), strides=[_HOP])
    magnitudes = b.ReduceL2(b.reshape(parts, [2, -1, _FRAMES]), [0], keepdims=0)
    bands = b.MatMul(b.transpose(magnitudes, [1, 0]), _mel_filters())
    return as_result(b, b.reshape(b.Log(b.Add(bands, _LOG_OFFSET)), [1, _FRAMES, _BANDS]))


def _windowed_waves() -> Array:
    """A cosine for each frequency, then a sine for each, under a periodic Hann window."""
    times = np.arange(_WINDOW)
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * times / _WINDOW)
    angles = 2 * np.pi * np.outer(np.fft.rfftfreq(_FFT_LENGTH), times)
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)]) * hann, F32)[:, None]


def _mel_filters() -> Array:
    """Triangles of height 1, evenly spaced on the mel scale, as [frequencies, bands]."""
    mels = np.log1p(np.fft.rfftfreq(_FFT_LENGTH, 1 / VGGISH_RATE) / 700)
    lowest, highest = math.log1p(_LOWEST_HZ / 700), math.log1p(_HIGHEST_HZ / 700)
    edges, width = np.linspace(lowest, highest, _BANDS + 2, retstep=True)
    return np.asarray(np.maximum(1 - np.abs(mels[:, None] - edges[1:-1]) / width, 0), F32)
