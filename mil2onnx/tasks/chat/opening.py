"""Opens a language model's parts as one decoder, with its tokenizer."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from mil2onnx.errors import Mil2OnnxError, SeveralModelsError, listing
from mil2onnx.options import Options, PathLike, ProviderOptions
from mil2onnx.runtime import providers
from mil2onnx.sources.finding import is_onnx
from mil2onnx.tasks.chat.decoder import Decoder
from mil2onnx.tasks.chat.ports import Inputs
from mil2onnx.tasks.layouts import find_layout, require_layout
from mil2onnx.tasks.layouts.language_model import HEAD, LanguageModel, is_whole_decoder
from mil2onnx.tasks.layouts.stateful_decoder import StatefulDecoder
from mil2onnx.tasks.parts import Part, open_parts
from mil2onnx.tasks.tokenizers import Tokenizer


def find_language_model(model: PathLike) -> LanguageModel:
    folder = open_parts(model)
    if find_layout(folder) is None:
        if len(folder.parts) == 1:
            Inputs(folder.parts[0].interface)  # It says which input is in the way.
            return StatefulDecoder(folder, {"decoder": folder.parts[0]})  # One with no state runs too.
        if whole := [part.path.name for part in folder.parts if is_whole_decoder(part)]:
            raise SeveralModelsError(f"{folder.path} holds several models, so name one: {listing(whole)}")
    layout = require_layout(folder, LanguageModel)  # type: ignore[type-abstract]
    layout.require_whole()
    return layout


def open_decoder(layout: LanguageModel, ep: str, options: Mapping[str, Any], owner: ExitStack) -> Decoder:
    """Opens a language model's parts with `Session`'s `options`. `owner` closes them."""
    provider = providers.candidates(ep, ProviderOptions.from_keywords(options))[0]
    is_fp32 = provider.is_cpu and Options.from_keywords(options).precision != "source"
    sessions = {
        role: owner.enter_context(part.open(ep, **_own_options(part, is_fp32), **options))
        for role, part in layout.parts.items()
    }
    head = sessions.pop(HEAD, None)
    return Decoder(list(sessions.values()), head, layout.slice_sizes)


def _own_options(part: Part, is_fp32: bool) -> dict[str, Any]:
    """What makes a source faster or more exact for chat. A converted file stays as it is."""
    if is_onnx(part.path):
        return {}
    interface, options = part.interface, dict[str, Any]()
    # Logits that are rounded to fp16 would tie. Where the model computes in fp16, this would widen its cache.
    if is_fp32 and any(port.dtype == "float16" for port in interface.outputs):
        options["io_type"] = "float32"
    gives_each_token = all(len(port.shape) == 3 and port.shape[1] != 1 for port in interface.outputs)
    if gives_each_token and len(part.interfaces) == 1 and is_whole_decoder(part):
        lengths = Inputs(interface).lengths
        if isinstance(lengths, range) and lengths[0] == 1:  # So the last token is never padding.
            options["last_token"] = True
    return options


def require_match(decoder: Decoder, tokenizer: Tokenizer) -> None:
    """Refuses a model that does not predict this tokenizer's next token."""
    vocabulary = decoder.logits.vocabulary
    tokenizer.files.require_fit(decoder.table_rows or vocabulary)
    if vocabulary < tokenizer.files.size:
        raise Mil2OnnxError(
            f"this is no language model: it gives {vocabulary:,} scores, for {tokenizer.files.size:,} tokens"
        )
    if decoder.looks_ahead():
        raise Mil2OnnxError("this is an encoder, whose tokens see later ones, so it cannot continue a text")
