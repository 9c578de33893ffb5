"""CTC models: one that takes samples, as wav2vec 2.0 and HuBERT do, or FluidAudio's Parakeet CTC folders."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Port
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike
from mil2onnx.tasks.layouts.speech_layout import SpeechLayout
from mil2onnx.tasks.parts import Part, PartsFolder
from mil2onnx.tasks.speech.front_end import FrontEnd, counting_encoder, find_front_end
from mil2onnx.tasks.speech.listening import Window, until_a_pause
from mil2onnx.tasks.speech.recogniser import Heard, Opener, Recogniser, require_numbers
from mil2onnx.tasks.speech.transcript import Segment, sentences
from mil2onnx.tasks.speech.vocabulary import Shelf, as_text, find_shelf, shelf_beside

_SETTINGS = (
    "added_tokens.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_USUAL_BLANKS = ("<pad>", "[PAD]", "<blank>", "<blk>")
_LATE_FRAMES = 2  # A word's last letter may come this long after its sound.


class Ctc(SpeechLayout):
    name = "CTC"

    @classmethod
    def find_parts(cls, folder: PartsFolder) -> Mapping[str, Part] | None:
        # A tagger of sounds also gives scores for each frame, so there must be a sign of a vocabulary.
        encoders = [
            part
            for part in folder.having()
            if (scores := _scores_port(part))
            and ("ctc" in scores.name or "input_values" in part.inputs or shelf_beside(folder, part))
        ]
        return find_front_end(folder, encoders)

    @property
    def padded_part(self) -> Part | None:
        return counting_encoder(self.parts)

    def companions(self, tokenizer: PathLike | None) -> dict[str, bytes]:
        return find_shelf(self.folder, self.parts["encoder"], tokenizer).files(*_SETTINGS)

    def own_files(self) -> dict[str, bytes]:
        shelf = shelf_beside(self.folder, self.parts["encoder"])
        return shelf.files(*_SETTINGS) if shelf else {}

    def recogniser(self, open_part: Opener, tokenizer: PathLike | None) -> Recogniser:
        return _Collapsing(self, open_part, tokenizer)


def _scores_port(part: Part) -> Port | None:
    """[1, frames, tokens], or [1, tokens, 1, frames] as the Neural Engine likes it."""
    ports = [port for port in part.outputs.values() if len(port.shape) == 3 or port.shape[2:-1] == (1,)]
    ports = [port for port in ports if port.shape[1] != 1]  # A language model's head scores one position.
    named = [port for port in ports if any(word in port.name for word in ("ctc", "logit", "prob", "score"))]
    return next(iter(named or (ports if "input_values" in part.inputs else [])), None)


class _Collapsing(Recogniser):
    def __init__(self, layout: Ctc, open_part: Opener, tokenizer: PathLike | None) -> None:
        encoder = layout.parts["encoder"]
        scores = _scores_port(encoder)
        assert scores is not None
        self._scores_name, count = scores.name, scores.shape[2 if len(scores.shape) == 3 else 1]
        shelf = find_shelf(layout.folder, encoder, tokenizer)
        self._pieces = _pieces(shelf, count if isinstance(count, int) else None)
        settings = _preprocessing(shelf)
        # transformers scales `input_values` unless it is told not to.
        self._normalizes = bool(settings.get("do_normalize", "input_values" in encoder.inputs))
        self.rate = settings.get("sampling_rate", self.rate)
        if not isinstance(self.rate, int) or not 1000 <= self.rate <= 768_000:
            raise Mil2OnnxError(f"the settings in {shelf.folder.path} have no valid sampling_rate")
        self._front_end = FrontEnd(layout.parts, open_part)
        self.window = self._front_end.window

    def hear(self, window: Window, language: str | None) -> Heard:
        samples = until_a_pause(window, self.rate)
        if self._normalizes:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        encoded = self._front_end.encode(samples)
        best = self._best_tokens(require_numbers(encoded.outputs, self._scores_name)[0])
        samples_in_a_frame = encoded.samples_in_a_frame(self._scores_name, len(best))
        best = best[: int(len(samples) / samples_in_a_frame) + _LATE_FRAMES]
        # A run of frames with the same token is one token.
        edges = np.r_[0, np.flatnonzero(np.diff(best)) + 1, len(best)]
        times = (edges * samples_in_a_frame / self.rate).tolist()
        tokens = map(Segment, times, times[1:], (self._pieces[token] for token in best[edges[:-1]]))
        return Heard(sentences(tokens), len(samples))

    def _best_tokens(self, scores: Array) -> Array:
        by_frame = scores if scores.ndim == 2 else scores[:, 0].T
        if by_frame.shape[1] != len(self._pieces):
            counts = f"{by_frame.shape[1]:,} tokens, but its vocabulary has {len(self._pieces):,}"
            raise Mil2OnnxError(f"the model scores {counts}")
        return np.asarray(by_frame.argmax(axis=1))


def _preprocessing(shelf: Shelf) -> dict[str, Any]:
    nested = shelf.settings("processor_config.json").get("feature_extractor")
    return shelf.settings("preprocessor_config.json") or (nested if isinstance(nested, dict) else {})


def _pieces(shelf: Shelf, count: int | None) -> list[str]:
    """What each of the model's `count` tokens adds to the text. The blank adds nothing."""
    settings, pieces = shelf.settings("tokenizer_config.json"), next(shelf.vocabularies())

    def special(role: str) -> Any:
        token = settings.get(f"{role}_token")
        return token.get("content") if isinstance(token, dict) else token

    blanks = [special("pad"), *_USUAL_BLANKS]
    is_nemo = any("\u2581" in piece for piece in pieces.values()) and not settings
    if is_nemo or not any(piece in blanks for piece in pieces.values()):
        return [*shelf.pieces_before_blank(count and count - 1), ""]
    added = shelf.settings("added_tokens.json")
    pieces |= {index: piece for piece, index in added.items() if isinstance(index, int)}
    count = count or len(pieces)
    # transformers adds <s> and </s> to a vocabulary, and the model may have been made with or without them.
    if abs(len(pieces) - count) > 2 or not pieces.keys() >= set(range(min(count, len(pieces)))):
        raise shelf.misfit(len(pieces), count)
    meanings = {special("word_delimiter") or "|": " ", special("pad"): ""}
    texts = [meanings.get(piece, as_text(piece)) for piece in (pieces.get(i, "") for i in range(count))]
    return [text.lower() for text in texts] if settings.get("do_lower_case") else texts
