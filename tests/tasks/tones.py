"""A language of four tones, which the tiny speech models understand."""

from pathlib import Path

import numpy as np
import soundfile

MODELS = Path(__file__).parent / "speech_models"
RATE = 16_000
WORDS = {"do": 400, "re": 800, "mi": 1600, "fa": 3200}  # Hertz.
GERMAN = ["eins", "zwei", "drei", "vier"]
SAMPLE = "do re mi fa re"


def spoken(text, rate=RATE):
    """Each word is a tone of 0.3 s between two gaps of 0.1 s. A dash is a second of silence."""
    times, gap = np.arange(round(0.3 * rate)) / rate, np.zeros(round(0.1 * rate))
    sounds = [
        np.zeros(rate) if word == "-" else np.r_[gap, 0.5 * np.sin(2 * np.pi * WORDS[word] * times), gap]
        for word in text.split()
    ]
    return np.concatenate(sounds).astype(np.float32)


def recorded(path, text, rate=RATE, channels=1):
    soundfile.write(path, spoken(text, rate)[:, None].repeat(channels, 1), rate)
    return path
