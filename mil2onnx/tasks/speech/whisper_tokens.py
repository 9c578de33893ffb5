"""Whisper's special tokens, and its rules for which token may come next."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.mil.types import Array
from mil2onnx.tasks.tokenizers import Tokenizer

_ENGLISH_ONLY_TOKENS = 51864
_LATEST_FIRST_TIMESTAMP = 50  # One second.


class WhisperTokens:
    """Whisper's ids: first text, then the end and the other special tokens, then the timestamps."""

    def __init__(self, tokenizer: Tokenizer, settings: Mapping[str, Any], count: int, frames: int) -> None:
        self.tokenizer, self.frames = tokenizer, frames
        ids = tokenizer.files.ids

        def special(*names: str) -> int:
            found = [ids[f"<|{name}|>"] for name in names if ids.get(f"<|{name}|>", count) < count]
            if not found:
                raise _misfit(tokenizer, f"it lacks <|{names[0]}|>")
            return found[0]

        self.end, self.start = special("endoftext"), special("startoftranscript")
        self.transcribe, self.no_speech = special("transcribe"), special("nospeech", "nocaptions")
        self.first_timestamp = special("notimestamps") + 1
        if (size := self.first_timestamp + frames + 1) != count:
            raise _misfit(tokenizer, f"it has {size:,} tokens, but the model has {count:,}")
        is_multilingual = settings.get("is_multilingual", count != _ENGLISH_ONLY_TOKENS)
        languages = range(self.start + 1, special("translate")) if is_multilingual else ()
        self.languages = {piece.strip("<|>"): index for piece, index in ids.items() if index in languages}
        listed = settings.get("suppress_tokens")
        self._suppressed = [
            *range(self.end + 1, self.first_timestamp),
            *(
                x
                for x in (listed if isinstance(listed, list) else ())
                if type(x) is int and 0 <= x < self.end
            ),
        ]

    def language_of(self, given: str) -> str:
        """The model's code for a language, such as "pt" for "pt-BR"."""
        code, known = re.split("[-_]", given.strip().lower())[0], sorted(self.languages) or ["en"]
        if code not in known:
            raise Mil2OnnxError(
                f"the model has no language '{printable(given)}'; its codes are {listing(known, most=200)}"
            )
        return code

    def likeliest_language(self, logits: Array) -> str:
        """The language with the best of the scores that follow the start token."""
        return max(self.languages, key=lambda code: logits[self.languages[code]], default="en")

    def prompt_for(self, language: str) -> list[int]:
        """What follows the start token."""
        return [self.languages[language], self.transcribe] if self.languages else []

    def next_log_probabilities(self, logits: Array, said: Sequence[int]) -> Array:
        """Scores the next token, with -inf for any that would not keep text between rising timestamps."""
        scores, first = logits.astype(np.float32), self.first_timestamp
        scores[self._suppressed] = -np.inf
        times = [token for token in said if token >= first]
        if not said:
            scores[:first] = scores[first + _LATEST_FIRST_TIMESTAMP + 1 :] = -np.inf
        elif said[-1] < first:
            scores[first : times[-1] + 1] = -np.inf
        elif len(said) > 1 and said[-2] < first:  # A segment has just ended.
            scores[: self.end] = scores[first : times[-1]] = -np.inf
        else:
            scores[first:] = -np.inf
        # The chance of a timestamp is spread over many, so together they compete with the best word.
        if _log_sum(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf
        return log_softmax(scores)


def log_softmax(scores: Array) -> Array:
    return scores - _log_sum(scores)


def _log_sum(scores: Array) -> float:
    top = float(scores.max())
    return top + float(np.log(np.exp(scores - top).sum())) if np.isfinite(top) else top


def _misfit(tokenizer: Tokenizer, reason: str) -> Mil2OnnxError:
    return Mil2OnnxError(
        f"the tokenizer in {tokenizer.files.origin} is not this Whisper's, as {reason}: "
        "name the model's own with `tokenizer`"
    )
