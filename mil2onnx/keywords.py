"""The options as typed keyword arguments. Editors read keywords.pyi: python -m scripts.option_keywords"""

from typing import Any, TypedDict

from mil2onnx.option_table import OptionGroup
from mil2onnx.options import InputOptions, Options, ProviderOptions, ReplyOptions, SessionOptions, TextOptions


def _keywords(name: str, *groups: type[OptionGroup]) -> Any:
    kinds = {option: kind | None for group in groups for option, kind, _ in group.rows()}
    return TypedDict(name, kinds, total=False)


ConvertKeywords = _keywords("ConvertKeywords", Options, InputOptions)
EvaluationKeywords = _keywords("EvaluationKeywords", Options, InputOptions, ProviderOptions)
SessionKeywords = _keywords("SessionKeywords", Options, InputOptions, SessionOptions)
TextKeywords = _keywords("TextKeywords", Options, InputOptions, SessionOptions, TextOptions)
ReplyKeywords = _keywords("ReplyKeywords", ReplyOptions)
ChatKeywords = _keywords("ChatKeywords", Options, SessionOptions, ReplyOptions)
