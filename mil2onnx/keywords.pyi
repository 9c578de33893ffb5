# Generated from options.py by: python -m scripts.option_keywords

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TypedDict

class ConvertKeywords(TypedDict, total=False):
    function: str | None
    shapes: Mapping[str, Sequence[int]] | None
    batch: int | str | None
    length: str | None
    outputs: Mapping[str, str] | Sequence[str] | None
    from_stage: int | None
    last_token: bool | None
    io_type: str | None
    default: Mapping[str, float] | None
    target: str | None
    precision: str | None
    arch: str | None
    quantize: str | None
    calibrate: str | PathLike[str] | None
    int8_activations: bool | None
    tune: bool | None
    without: Sequence[str] | None
    tokenizer: str | PathLike[str] | None
    weights: str | PathLike[str] | None
    synthetic_weights: bool | None
    external_data: bool | None
    expand_weights: bool | None
    keep_compressed: bool | None
    fit: str | None
    confidence: float | None
    iou: float | None
    encoding: str | None
    sample_rate: int | None
    frames: bool | None
    hop: int | None
    feed_back: Mapping[str, str] | None

class EvaluationKeywords(ConvertKeywords, total=False):
    ep_options: Mapping[str, str] | None
    threads: int | None
    device: int | None
    compute_units: str | None

class SessionKeywords(EvaluationKeywords, total=False):
    allow_fallback: bool | None
    no_check: bool | None

class TextKeywords(SessionKeywords, total=False):
    pool: str | None
    labels: Sequence[str] | None

class ReplyKeywords(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    seed: int | None
    max_tokens: int | None

class ChatKeywords(ReplyKeywords, total=False):
    function: str | None
    shapes: Mapping[str, Sequence[int]] | None
    batch: int | str | None
    length: str | None
    outputs: Mapping[str, str] | Sequence[str] | None
    from_stage: int | None
    last_token: bool | None
    io_type: str | None
    default: Mapping[str, float] | None
    target: str | None
    precision: str | None
    arch: str | None
    quantize: str | None
    calibrate: str | PathLike[str] | None
    int8_activations: bool | None
    tune: bool | None
    without: Sequence[str] | None
    tokenizer: str | PathLike[str] | None
    weights: str | PathLike[str] | None
    synthetic_weights: bool | None
    external_data: bool | None
    expand_weights: bool | None
    keep_compressed: bool | None
    ep_options: Mapping[str, str] | None
    threads: int | None
    device: int | None
    compute_units: str | None
    allow_fallback: bool | None
    no_check: bool | None
