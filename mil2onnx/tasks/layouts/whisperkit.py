"""WhisperKit's folders: a mel spectrogram, an audio encoder, and a text decoder that takes a token a call.

A TextDecoderContextPrefill part is left unused. It saves three calls by a table of caches that were averaged
over random sounds, and the decoder itself gives the exact ones.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike
from mil2onnx.sources import hub
from mil2onnx.tasks.layouts.speech_layout import SpeechLayout
from mil2onnx.tasks.parts import Part, PartsFolder
from mil2onnx.tasks.speech.recogniser import Opener, Recogniser, require_numbers
from mil2onnx.tasks.speech.whisper import Whisper, WhisperModel
from mil2onnx.tasks.speech.whisper_tokens import WhisperTokens
from mil2onnx.tasks.tokenizers import Tokenizer, find_tokenizer

if TYPE_CHECKING:
    from mil2onnx.session import Session

_MEL, _ENCODED = "melspectrogram_features", "encoder_output_embeds"
_STEP_INPUTS = ("input_ids", "cache_length", "kv_cache_update_mask", "decoder_key_padding_mask")
_MASKED = -1e4
# A decoder need not name its source, and all sizes with the same number of tokens share their tokenizer.
_SOURCES_BY_TOKENS = {
    51864: "openai/whisper-tiny.en",
    51865: "openai/whisper-tiny",
    51866: "openai/whisper-large-v3",
}


class WhisperKit(SpeechLayout):
    name = "WhisperKit"
    configuration = ("config.json", "generation_config.json")

    @classmethod
    def find_parts(cls, folder: PartsFolder) -> Mapping[str, Part] | None:
        found = {
            "preprocessor": folder.having(["audio"], [_MEL]),
            "encoder": folder.having([_MEL], [_ENCODED]),
            "decoder": folder.having(_STEP_INPUTS, ["logits"]),
        }
        return {role: parts[0] for role, parts in found.items()} if all(found.values()) else None

    def companions(self, tokenizer: PathLike | None) -> dict[str, bytes]:
        files = dict(self._tokens(tokenizer).tokenizer.files.files)
        files.pop("config.json", None)  # The tokenizer may be that of another size.
        return files | super().companions(tokenizer)

    def recogniser(self, open_part: Opener, tokenizer: PathLike | None) -> Recogniser:
        tokens = self._tokens(tokenizer)
        return Whisper(_Parts(self.parts, open_part), tokens)

    def _tokens(self, named: PathLike | None) -> WhisperTokens:
        count = _size(self.parts["decoder"], "logits")
        tokenizer = self._tokenizer(named, count)
        settings: dict[str, Any] = {}
        for name in self.configuration:  # The source's own stands in for a file that the folder lacks.
            settings |= self.folder.settings(name) or tokenizer.files.settings.get(name, {})
        frames = _size(self.parts["encoder"], _ENCODED)
        return WhisperTokens(tokenizer, settings, count, frames)

    def _tokenizer(self, named: PathLike | None, count: int) -> Tokenizer:
        interface = self.parts["decoder"].interface
        version = interface.about.get("version", "")
        source = version if "/" in version and hub.is_name(version) else _SOURCES_BY_TOKENS.get(count)
        return find_tokenizer(named, self.folder.path, interface.user_metadata, hub_name=source)


def _size(part: Part, port: str) -> int:
    """Of a port's last axis."""
    shape = (part.inputs | part.outputs)[port].shape
    if not shape or isinstance(shape[-1], str):
        raise Mil2OnnxError(f"'{port}' of {part.path} has no fixed length, as WhisperKit's have")
    return shape[-1]


class _Parts(WhisperModel):
    """WhisperKit's parts as one model. The decoder's KV cache is two inputs, or part of its state."""

    def __init__(self, parts: Mapping[str, Part], open_part: Opener) -> None:
        self.window = _size(parts["preprocessor"], "audio")
        self.positions = _size(parts["decoder"], "kv_cache_update_mask")
        self._audio_rank = len(parts["preprocessor"].inputs["audio"].shape)
        self._preprocessor, self._encoder = open_part(parts["preprocessor"]), open_part(parts["encoder"])
        self._decoder: Session = open_part(parts["decoder"])
        interface = self._decoder.interface
        self._held = [
            port for port in (*interface.inputs, *interface.states) if port.name not in _STEP_INPUTS
        ]
        if flexible := [port.name for port in self._held if str in map(type, port.shape)]:
            raise Mil2OnnxError(
                f"the decoder's {listing(flexible)} must have a fixed shape, as in WhisperKit"
            )
        self._state_names = [port.name for port in interface.states]
        # By output, the cache in whose column it is written.
        self._updated = {
            f"{kind}_cache_updates": port.name
            for kind in ("key", "value")
            for port in self._held
            if port.name in (f"{kind}_cache", f"self_attn_{kind}_cache")
            and f"{kind}_cache_updates" in parts["decoder"].outputs
        }
        known = [*self._updated.values(), *parts["encoder"].outputs]
        unknown = (port.name for port in self._held if port.name not in known)
        if unknown_names := [name for name in unknown if not self._starts_by_itself(name)]:
            raise Mil2OnnxError(f"the decoder takes {listing(unknown_names)}, which no other part gives")
        self._encoded: Mapping[str, Array] = {}
        self._values: dict[str, Array] = {}
        self._position = 0
        self._writes_own_state = False

    def _starts_by_itself(self, name: str) -> bool:
        """Whether it is a mask over the encoder's frames, or a state that the decoder fills."""
        is_own = name in self._state_names and not name.startswith(("encoder", "cross"))
        return is_own or name.endswith("padding_mask")

    def listen(self, samples: Array) -> None:
        audio = np.pad(samples, (0, self.window - len(samples))).reshape([1] * (self._audio_rank - 1) + [-1])
        self._encoded = self._encoder.run({_MEL: self._preprocessor.run({"audio": audio})[_MEL]})

    def restart(self) -> None:
        frames = self._encoded[_ENCODED].shape[-1]
        self._position, self._values = 0, {}
        for port in self._held:
            value = self._values[port.name] = np.zeros([int(size) for size in port.shape], port.dtype)
            if port.name in self._encoded:  # A state is padded to a round number of frames.
                given = self._encoded[port.name]
                value[..., : given.shape[-1]] = given
            elif port.name.endswith("padding_mask"):
                value[..., frames:] = _MASKED
        self._send_state()

    def step(self, token: int) -> Array:
        position, columns = self._position, np.arange(self.positions)[None]
        outputs = self._decoder.run(
            {
                "input_ids": token,
                "cache_length": position,
                "kv_cache_update_mask": columns == position,
                # WhisperKit has -1e4 here, but only -inf lets the cpu target skip the unused columns.
                "decoder_key_padding_mask": np.where(columns <= position, 0, -np.inf),
                **{name: value for name, value in self._values.items() if name not in self._state_names},
            }
        )
        self._position += 1
        caches_in_state = [name for name in self._updated.values() if name in self._state_names]
        if caches_in_state and position == 0:
            self._writes_own_state = bool(self._decoder.get_state()[caches_in_state[0]].any())
        for output, cache in self._updated.items():
            column = self._values[cache][..., position]
            column[...] = outputs[output].reshape(column.shape)
        if caches_in_state and not self._writes_own_state:
            self._send_state()
        return require_numbers(outputs, "logits").ravel()

    def _send_state(self) -> None:
        if self._state_names:
            self._decoder.set_state({name: self._values[name] for name in self._state_names})
