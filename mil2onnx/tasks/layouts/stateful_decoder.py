"""A language model in one part, as Apple, swift-transformers and our own recipe export it."""

from collections.abc import Mapping

from mil2onnx.tasks.layouts.language_model import LanguageModel, is_whole_decoder
from mil2onnx.tasks.parts import Part, PartsFolder


class StatefulDecoder(LanguageModel):
    name = "a stateful decoder"

    @classmethod
    def find_parts(cls, folder: PartsFolder) -> Mapping[str, Part] | None:
        is_alone = len(folder.parts) == 1
        return {"decoder": folder.parts[0]} if is_alone and is_whole_decoder(folder.parts[0]) else None
