"""FluidAudio's Parakeet folders: an encoder, an LSTM decoder and a joint, as TDT or as plain RNN-T."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Port
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike
from mil2onnx.tasks.layouts.speech_layout import SpeechLayout
from mil2onnx.tasks.parts import Part, PartsFolder
from mil2onnx.tasks.speech.front_end import FrontEnd, counting_encoder, find_front_end, length_in
from mil2onnx.tasks.speech.listening import Window, until_a_pause
from mil2onnx.tasks.speech.recogniser import Heard, Opener, Recogniser, require_numbers
from mil2onnx.tasks.speech.transcript import Segment, sentences
from mil2onnx.tasks.speech.vocabulary import find_shelf

_MOST_TOKENS_IN_A_FRAME = 10  # As in NeMo. A model could otherwise stay on one frame for ever.


class Transducer(SpeechLayout):
    name = "Parakeet transducer"

    @classmethod
    def find_parts(cls, folder: PartsFolder) -> Mapping[str, Part] | None:
        decoders = folder.having(["targets", "h_in", "c_in"], ["h_out", "c_out"])
        decoders = [part for part in decoders if _starting(part.outputs.values(), "decoder")]
        # A joint that picks the token itself has less to copy out.
        joints = sorted(filter(_is_joint, folder.having()), key=lambda part: "token_id" not in part.outputs)
        joints.sort(key=lambda part: part.name not in folder.preferred)
        encoders = [part for part in folder.having() if _starting(part.outputs.values(), "encode")]
        front_end = find_front_end(folder, encoders) if decoders and joints else None
        return {**front_end, "decoder": decoders[0], "joint": joints[0]} if front_end else None

    @property
    def padded_part(self) -> Part | None:
        return counting_encoder(self.parts)

    def companions(self, tokenizer: PathLike | None) -> dict[str, bytes]:
        return find_shelf(self.folder, self.parts["decoder"], tokenizer).files()

    def recogniser(self, open_part: Opener, tokenizer: PathLike | None) -> Recogniser:
        return _Transducing(self, open_part, tokenizer)


def _starting(ports: Iterable[Port], start: str) -> Port | None:
    """The port of rank 3 whose name starts so, as `encoder`, `encoder_step` and `encoder_outputs` do."""
    return next((port for port in ports if port.name.startswith(start) and len(port.shape) == 3), None)


def _is_joint(part: Part) -> bool:
    """Whether it can join one frame and one token. Some folders also have a joint for a whole window."""
    ports = [_starting(part.inputs.values(), start) for start in ("encoder", "decoder")]
    takes_steps = all(port and sum(size != 1 for size in _least_shape(port)) <= 1 for port in ports)
    return takes_steps and len(part.inputs) == 2 and bool({"token_id", "logits"} & part.outputs.keys())


def _least_shape(port: Port) -> list[int]:
    return [
        size if isinstance(size, int) else max(port.flexible.bounds(axis)[0], 1)
        for axis, size in enumerate(port.shape)
    ]


def _as_step(vector: Array, port: Port) -> Array:
    """Joints take [1, width, 1] or [1, 1, width]."""
    return vector.reshape((1, -1, 1) if _least_shape(port)[1] > 1 else (1, 1, -1))


class _Transducing(Recogniser):
    def __init__(self, layout: Transducer, open_part: Opener, tokenizer: PathLike | None) -> None:
        def port(ports: Mapping[str, Port], start: str) -> Port:
            found = _starting(ports.values(), start)
            assert found is not None
            return found

        encoder, decoder, joint = (layout.parts[role] for role in ("encoder", "decoder", "joint"))
        shelf = find_shelf(layout.folder, decoder, tokenizer)
        self._decoder, self._decoder_inputs = open_part(decoder), decoder.inputs
        # The last row of the decoder's table is the blank's.
        rows = next(each.table_rows for each in self._decoder.interface.inputs if each.name == "targets")
        self._pieces = shelf.pieces_before_blank(rows and rows - 1)
        self._blank = len(self._pieces)
        self._joint, self._front_end = open_part(joint), FrontEnd(layout.parts, open_part)
        self._heard_port, self._said_port = port(joint.inputs, "encoder"), port(joint.inputs, "decoder")
        self._frames_name, self._said_name = (
            port(encoder.outputs, "encode").name,
            port(decoder.outputs, "decoder").name,
        )
        self.window = self._front_end.window

    def hear(self, window: Window, language: str | None) -> Heard:
        samples = until_a_pause(window, self.rate)
        encoded = self._front_end.encode(samples)
        frames = self._by_frame(require_numbers(encoded.outputs, self._frames_name)[0])
        samples_in_a_frame = encoded.samples_in_a_frame(self._frames_name, len(frames))
        filled = length_in(encoded.outputs, otherwise=int(np.ceil(len(samples) / samples_in_a_frame)))
        tokens = self._tokens(frames[:filled], samples_in_a_frame / self.rate)
        return Heard(sentences(tokens), len(samples))

    def _by_frame(self, encoded: Array) -> Array:
        """Encoders give [width, frames], but the first that were published gave [frames, width]."""
        width = max(_least_shape(self._heard_port))
        is_by_frame = encoded.shape[0] != width if width > 1 else self._frames_name != "encoder"
        return encoded if is_by_frame else encoded.T

    def _tokens(self, frames: Array, seconds_in_a_frame: float) -> Iterator[Segment]:
        """Decodes greedily. A TDT joint also says how many frames to move on, and an RNN-T's is 0."""
        zeros = {
            f"{name}_out": np.zeros(_least_shape(self._decoder_inputs[f"{name}_in"]), np.float32)
            for name in "hc"
        }
        said, frame, in_this_frame = self._say(self._blank, zeros), 0, 0
        while frame < len(frames):
            token, duration = self._decide(frames[frame], said[self._said_name])
            if token != self._blank:
                end = frame + max(duration, 1)
                yield Segment(frame * seconds_in_a_frame, end * seconds_in_a_frame, self._pieces[token])
                said, in_this_frame = self._say(token, said), in_this_frame + 1
            if duration or token == self._blank or in_this_frame == _MOST_TOKENS_IN_A_FRAME:
                frame, in_this_frame = frame + max(duration, 1), 0

    def _say(self, token: int, before: Mapping[str, Array]) -> Mapping[str, Array]:
        lengths = {name: 1 for name in self._decoder_inputs if "length" in name}
        return self._decoder.run(
            {"targets": token, "h_in": before["h_out"], "c_in": before["c_out"], **lengths}
        )

    def _decide(self, heard: Array, said: Array) -> tuple[int, int]:
        steps = (self._heard_port, heard), (self._said_port, said)
        outputs = self._joint.run({port.name: _as_step(vector, port) for port, vector in steps})
        if "token_id" in outputs:
            token = int(outputs["token_id"].item())
            duration = int(outputs["duration"].item()) if "duration" in outputs else 0
        else:
            scores, durations = np.split(require_numbers(outputs, "logits").ravel(), [self._blank + 1])
            token, duration = int(scores.argmax()), int(durations.argmax()) if len(durations) else 0
        if not 0 <= token <= self._blank:
            raise Mil2OnnxError(f"the joint gave the token {token}, but the vocabulary has {self._blank:,}")
        return token, duration
