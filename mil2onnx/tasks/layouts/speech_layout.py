"""What the layouts for `transcribe` have in common."""

from abc import abstractmethod

from mil2onnx.options import PathLike
from mil2onnx.tasks.layouts.layout import Layout
from mil2onnx.tasks.speech.recogniser import Opener, Recogniser


class SpeechLayout(Layout):
    task = "transcribe"

    @abstractmethod
    def recogniser(self, open_part: Opener, tokenizer: PathLike | None) -> Recogniser:
        """Reads the configuration, and loads the parts."""
