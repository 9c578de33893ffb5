"""NeMo's log-mel spectrogram, for the folders that leave it to their caller."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mil2onnx.mil.types import Array

HOP = 160
_RATE, _FFT_SIZE, _WINDOW = 16_000, 512, 400
_PRE_EMPHASIS = 0.97


def spectrogram(samples: Array, length: int, bands: int) -> tuple[Array, int]:
    """[1, bands, frames] of padded samples, and how many frames the first `length` fill.

    Each band has zero mean and unit variance over those frames, and is zero after them.
    """
    emphasised = np.r_[samples[0], samples[1:] - _PRE_EMPHASIS * samples[:-1]]
    frames = sliding_window_view(np.pad(emphasised, _FFT_SIZE // 2), _FFT_SIZE)[::HOP]
    window = np.pad(np.hanning(_WINDOW), (_FFT_SIZE - _WINDOW) // 2)
    logs = np.log(_filters(bands) @ (np.abs(np.fft.rfft(frames * window)) ** 2).T + 2.0**-24)
    filled = logs[:, : length // HOP]
    scaled = np.zeros(logs.shape, np.float32)
    spread = filled.std(axis=1, ddof=1, keepdims=True) + 1e-5
    scaled[:, : filled.shape[1]] = (filled - filled.mean(axis=1, keepdims=True)) / spread
    return scaled[None], filled.shape[1]


@cache
def _filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_RATE / 2 / 1000) / step, bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(_FFT_SIZE, 1 / _RATE)
    triples = sliding_window_view(corners, 3)
    return np.stack([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in triples])
