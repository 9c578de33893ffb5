"""What the speech layouts share: segments, subtitles, pauses and the spectrogram."""

import numpy as np
import torch

from mil2onnx.tasks.speech import mel
from mil2onnx.tasks.speech.listening import Window, is_like_noise, until_a_pause
from mil2onnx.tasks.speech.transcript import Segment, Transcript, sentences, tidied
from tests.tasks.tones import RATE, spoken


def texts(*pieces):
    return [
        each.text.strip() for each in sentences(Segment(n / 9, (n + 1) / 9, x) for n, x in enumerate(pieces))
    ]


def test_segments_end_with_sentences_and_never_within_a_word():
    assert texts(" It", " is", " 3", ".", "5", ".", " Go", "!") == ["It is 3.5.", "Go!"]
    assert texts(*[" ab", "cd"] * 20) == ["abcd " * 9 + "abcd"] * 2
    assert texts(*[" word"] * 6, ",", *[" word"] * 12)[0] == "word " * 5 + "word,"
    assert texts("\u306f", "\u3044", "\u3002", "\u3044") == ["\u306f\u3044\u3002", "\u3044"]


def test_chinese_and_japanese_are_joined_without_spaces():
    def joined(*words):
        return Transcript.of([Segment(0, 1, word) for word in words], None).text

    assert joined("\u4f60\u3002", "\u597d", "OK", "\ub124", "\ub124") == "\u4f60\u3002\u597d OK \ub124 \ub124"


def test_a_models_text_stays_text():
    transcript = Transcript.of([tidied(Segment(0, 9, " <b>\n\n2 --> \x1b[2J"), 3599.5, 1)], None)
    assert transcript.formatted("srt") == "1\n00:59:59,500 --> 01:00:00,500\n<b> 2 -> \\x1b[2J\n\n"
    assert transcript.formatted("vtt").endswith("\n&lt;b&gt; 2 --&gt; \\x1b[2J\n")


def test_a_window_is_cut_in_its_longest_pause():
    samples = np.random.default_rng(0).normal(0, 0.1, 15_000)
    samples[8000:8500] *= 0.01
    samples[13_000:13_150] = 0
    assert 8000 < len(until_a_pause(Window(samples, 0, False), 1000)) < 8500
    assert len(until_a_pause(Window(samples, 0, True), 1000)) == 15_000


def test_noise_that_starts_or_swells_is_still_noise():
    hiss = np.random.default_rng(0).normal(0, 0.01, 80_000)
    assert is_like_noise(np.r_[np.zeros(20_000), hiss * np.linspace(0.1, 2, len(hiss))], RATE)
    assert not is_like_noise(hiss[:16_000] + spoken("do mi"), RATE)


def test_the_spectrogram_is_nemos():
    samples = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    x = torch.from_numpy(samples)
    x, window = torch.cat([x[:1], x[1:] - 0.97 * x[:-1]]), torch.hann_window(400, periodic=False)
    powers = torch.stft(x, 512, 160, 400, window, pad_mode="constant", return_complex=True).abs() ** 2
    logs = (torch.from_numpy(mel._filters(80)).float() @ powers + 2.0**-24).log()[:, :40]
    found, length = mel.spectrogram(samples, 6400, 80)
    assert (found.shape, length, found[..., 40:].any()) == ((1, 80, 51), 40, False)
    expected = (logs - logs.mean(1, True)) / (logs.std(1, keepdim=True) + 1e-5)
    np.testing.assert_allclose(found[0, :, :40], expected, atol=1e-3)
