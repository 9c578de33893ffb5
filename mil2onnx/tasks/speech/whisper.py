"""Decodes a window as Whisper does: with timestamps, again at a higher temperature if that goes wrong."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from mil2onnx.errors import warn
from mil2onnx.mil.types import Array
from mil2onnx.tasks.speech.listening import Window, is_like_noise
from mil2onnx.tasks.speech.recogniser import Heard, Recogniser
from mil2onnx.tasks.speech.transcript import Segment
from mil2onnx.tasks.speech.whisper_tokens import WhisperTokens, log_softmax

# These four are the values of Whisper's authors.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION = 2.4  # Text that compresses more is stuck in a loop.
_LEAST_LOG_PROBABILITY = -1.0
_MOST_NO_SPEECH = 0.6

_MOST_NO_SPEECH_IN_NOISE = 0.3
_LEAST_HALVED_SECONDS = 4


class WhisperModel(ABC):
    window: int  # Samples.
    positions: int  # How many tokens the decoder's cache holds.

    @abstractmethod
    def listen(self, samples: Array) -> None:
        """Encodes a window, or less."""

    @abstractmethod
    def restart(self) -> None:
        """Empties the decoder's cache."""

    @abstractmethod
    def step(self, token: int) -> Array:
        """The scores of the token that follows this one."""


@dataclass(frozen=True)
class _Attempt:
    said: list[int]  # Without the prompt and the end.
    has_ended: bool  # Or else it filled the cache.
    language: str
    log_probability: float  # Of a token, on average.
    no_speech: float
    compression: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech > _MOST_NO_SPEECH and self.log_probability < _LEAST_LOG_PROBABILITY

    @property
    def is_looping(self) -> bool:
        return self.compression > _MOST_COMPRESSION


class Whisper(Recogniser):
    def __init__(self, model: WhisperModel, tokens: WhisperTokens) -> None:
        self._model, self._tokens, self.window = model, tokens, model.window
        self._samples_in_a_tick = model.window // tokens.frames

    def language_of(self, given: str) -> str:
        return self._tokens.language_of(given)

    def hear(self, window: Window, language: str | None) -> Heard:
        size = len(window.samples)
        self._model.listen(window.samples)
        attempt = self._best_attempt(language)
        # Whisper is often sure of the words that it invents for noise, while it doubts that there is speech.
        is_noise = attempt.no_speech > _MOST_NO_SPEECH_IN_NOISE and is_like_noise(window.samples, self.rate)
        if attempt.is_silence or is_noise:
            return Heard([], size)
        closed, opened_at, rest = self._segments(attempt.said)
        if closed and opened_at is None and attempt.has_ended:
            return self._heard(closed, size, attempt)
        if closed:  # The window ends within a segment, so the next starts where the last whole one ends.
            return self._heard(closed, min(round(closed[-1].end * self.rate), size), attempt)
        if not attempt.has_ended:
            if size >= _LEAST_HALVED_SECONDS * self.rate and not attempt.is_looping:
                return self.hear(Window(window.samples[: size // 2], window.start, False), language)
            warn(f"the decoder ran out of room after {window.start / self.rate:.0f} s: words may be missing")
        return self._heard([Segment(opened_at or 0, size / self.rate, self._text(rest))], size, attempt)

    def _heard(self, segments: list[Segment], used: int, attempt: _Attempt) -> Heard:
        """What starts after the sound's end was heard in the padding."""
        return Heard([each for each in segments if each.start * self.rate < used], used, attempt.language)

    def _segments(self, said: list[int]) -> tuple[list[Segment], float | None, list[int]]:
        """The segments that have both timestamps, and the start and the tokens of one that lacks its end."""
        closed, start = [], None
        words: list[int] = []
        for token in said:
            seconds = (token - self._tokens.first_timestamp) * self._samples_in_a_tick / self.rate
            if token < self._tokens.first_timestamp:
                words.append(token)
            elif start is None:
                start = seconds
            else:
                closed.append(Segment(start, seconds, self._text(words)))
                start, words = None, []
        return closed, start, words

    def _best_attempt(self, language: str | None) -> _Attempt:
        # The seed is fixed, so that a recording always gets the same transcript.
        random = np.random.default_rng(0)
        attempts = []
        for temperature in _TEMPERATURES:
            attempt = self._attempt(language, temperature, random)
            is_sure = attempt.log_probability >= _LEAST_LOG_PROBABILITY
            if attempt.is_silence or (is_sure and not attempt.is_looping):
                return attempt
            attempts.append(attempt)
        return max(attempts, key=lambda each: (not each.is_looping, each.log_probability))

    def _attempt(self, language: str | None, temperature: float, random: np.random.Generator) -> _Attempt:
        model, tokens = self._model, self._tokens
        model.restart()
        logits = model.step(tokens.start)
        no_speech = float(np.exp(log_softmax(logits.astype(np.float32))[tokens.no_speech]))
        language = language or tokens.likeliest_language(logits)
        prompt = tokens.prompt_for(language)
        for token in prompt:
            logits = model.step(token)
        said: list[int] = []
        total = 0.0
        while True:
            scores = tokens.next_log_probabilities(logits, said)
            noise = temperature * random.gumbel(size=len(scores)) if temperature else 0
            token = int((scores + noise).argmax())
            total += float(scores[token])
            if token == tokens.end or 1 + len(prompt) + len(said) >= model.positions:
                break
            said.append(token)
            logits = model.step(token)
        text = self._text(said).encode()
        compression = len(text) / len(zlib.compress(text))
        return _Attempt(said, token == tokens.end, language, total / (len(said) + 1), no_speech, compression)

    def _text(self, said: list[int]) -> str:
        return self._tokens.tokenizer.decode([token for token in said if token < self._tokens.end])
