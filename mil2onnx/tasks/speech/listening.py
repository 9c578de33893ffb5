"""Goes through a recording one window at a time, past its silences, and finds its pauses."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mil2onnx.mil.types import Array

# Silence, hum and hiss keep their level in each of these octaves, and speech does not.
_BAND_EDGES_HZ = (250, 500, 1000, 2000, 4000)
_LEVEL_SECONDS = 0.256
_QUICK_LEVEL_SECONDS = 0.096  # In a sound of under a second, where the other would blur a word.
_CHANGE_DB = 7.0  # Steady noise moves by up to 6 dB in half a minute.
_LEAST_POWER = 1e-10  # About that of one step of a 16-bit sample.
_LEAST_STEADY_SECONDS = 0.4  # A shorter sound may be one long vowel.
_LEAD_SECONDS = 0.5  # Of the silence before a sound, which stays with it.
_LEAST_SKIPPED_SECONDS = 1.0

_TICK_SECONDS = 0.01
_PAUSE_TICKS, _GAP_TICKS = 40, 10


@dataclass(frozen=True)
class Window:
    samples: Array
    start: int  # Its first sample's place in the recording.
    is_last: bool


class Listener:
    """Holds little more than one window of a recording, whatever its length."""

    def __init__(self, blocks: Iterator[Array], rate: int, size: int) -> None:
        self._blocks, self._rate, self._size = blocks, rate, size
        self._held: Array = np.empty(0, np.float32)
        self.position = 0

    def next_window(self) -> Window | None:
        """The next window that is not silent, or None at the end. It is the same until `advance`."""
        while self._fill():
            window = Window(self._held[: self._size], self.position, len(self._held) <= self._size)
            steady = _steady_start(window.samples, self._rate)
            skipped = steady - round(_LEAD_SECONDS * self._rate)
            if steady == len(window.samples):
                self.advance(steady if window.is_last else max(skipped, steady // 2))
            elif skipped >= _LEAST_SKIPPED_SECONDS * self._rate:
                self.advance(skipped)
            else:
                return window
        return None

    def advance(self, count: int) -> None:
        self._held, self.position = self._held[count:], self.position + count

    def _fill(self) -> bool:
        """Reads a window of samples, and one more, which tells whether the window is the last."""
        blocks, count = [self._held], len(self._held)
        while count <= self._size and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            count += len(block)
        self._held = np.concatenate(blocks)
        return count > 0


def _steady_start(samples: Array, rate: int) -> int:
    """How many samples pass before the sound first changes, which is all of them for a silence."""
    if len(samples) < _LEAST_STEADY_SECONDS * rate:
        return 0 if samples.var() > _LEAST_POWER * 10 else len(samples)
    starts, levels = _levels(samples, rate)
    ranges = np.maximum.accumulate(levels) - np.minimum.accumulate(levels)
    changed = np.flatnonzero((ranges > _CHANGE_DB).any(axis=1))
    return int(starts[changed[0]]) if len(changed) else len(samples)


def is_like_noise(samples: Array, rate: int) -> bool:
    """Whether only the loudness changes. In speech, the balance of high and low changes with each sound."""
    _, levels = _levels(samples, rate)
    audible = levels[levels.min(axis=1) > 10 * np.log10(2 * _LEAST_POWER)]
    balances = audible - audible.mean(axis=1, keepdims=True)
    return not len(audible) or bool((np.ptp(balances, axis=0) <= _CHANGE_DB).all())


def _levels(samples: Array, rate: int) -> tuple[Array, Array]:
    """Where each of some overlapping stretches starts, and its decibels in each band."""
    size = min(round((_LEVEL_SECONDS if len(samples) >= rate else _QUICK_LEVEL_SECONDS) * rate), len(samples))
    starts = np.r_[0 : len(samples) - size : max(size // 2, 1), len(samples) - size]
    spectra = np.abs(np.fft.rfft(sliding_window_view(samples, size)[starts] * np.hanning(size)) / size) ** 2
    edges = np.searchsorted(np.fft.rfftfreq(size, 1 / rate), _BAND_EDGES_HZ)
    powers = np.stack([band.sum(axis=1) for band in np.split(spectra, edges, axis=1)[1:-1]], axis=1)
    return starts, 10 * np.log10(powers + _LEAST_POWER)


def until_a_pause(window: Window, rate: int) -> Array:
    """The window up to its quietest pause. Models drop whole sentences from one that ends in mid-speech."""
    tick = max(round(_TICK_SECONDS * rate), 1)
    # What is left over must be long enough to be known for silence, if the recording ends there.
    count = (len(window.samples) - round(_LEAST_STEADY_SECONDS * rate)) // tick
    if window.is_last or count < 2 * _PAUSE_TICKS:
        return window.samples
    first = count // 3
    powers = window.samples[first * tick : count * tick].reshape(-1, tick).var(axis=1) + _LEAST_POWER
    # A long pause lies between sentences. Where there is none, its quietest moment lies between words.
    pause = _quietest(powers, _PAUSE_TICKS)
    gap = _quietest(powers[pause : pause + _PAUSE_TICKS], _GAP_TICKS)
    return window.samples[: (first + pause + gap + _GAP_TICKS // 2) * tick]


def _quietest(powers: Array, length: int) -> int:
    """Where the quietest stretch starts. Of those that are nearly as quiet it is the last, for fewer cuts."""
    sums = sliding_window_view(powers, length).sum(axis=1)
    return int(np.flatnonzero(sums <= 1.5 * sums.min())[-1])
