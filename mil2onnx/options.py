"""The table of options, from which come the Python keywords, the flags, the help and the cache's keys.

A message names an option as `name`, or as `name=value`, and the command line shows that as its flag.
"""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, OptionError
from mil2onnx.option_table import Option as Option
from mil2onnx.option_table import OptionGroup as OptionGroup
from mil2onnx.option_table import (
    option,
    read_batch,
    read_defaults,
    read_encoding,
    read_labels,
    read_number,
    read_outputs,
    read_place,
    read_rules,
    read_shapes,
    stamp_of_files,
)

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str, int, int], None]  # What is being done, how much is, and of how much.

# Each names a file, in `targets` or in `runtime/providers`. They are listed here so that --help loads none.
TARGETS = ("portable", "cpu", "cuda", "coreml", "webgpu")
PROVIDERS = ("cuda", "coreml", "webgpu", "cpu")  # In the order that `auto` tries them.
ENGINE_TARGETS = ("genai", "ultralytics")  # These write for another engine, and take only some models.
FOLDER_TARGETS = ("genai",)  # These write a folder, and not one model.

ALL_TARGETS = (*TARGETS, *ENGINE_TARGETS)
DEFAULT_TARGET = TARGETS[0]
PRECISIONS = ("fp32", "source")
ARCHITECTURES = ("x86", "arm")
TRANSCRIPT_FORMATS = ("txt", "srt", "vtt", "json")
FITS = ("letterbox", "crop", "stretch")

PORTS, TARGET, WEIGHTS = "The model's inputs and outputs", "Target", "Weights"
MEDIA, PROVIDER = "Photos and recordings", "Provider"


def no_progress(what: str, done: int, total: int) -> None:
    """The `Progress` of a caller who gave none."""


def _this_architecture() -> str:
    return "arm" if platform.machine().lower().startswith(("arm", "aarch")) else "x86"


@dataclass(frozen=True, kw_only=True)
class Options(OptionGroup):
    """The options that change the converted file. Together they are its key in the cache."""

    function: str | None = option(
        None, PORTS, "Which function of the model. Default: the model's own default.", metavar="NAME"
    )
    shapes: Mapping[str, Sequence[int]] = option(
        dict, PORTS, "Pin a flexible input's shape.", read=read_shapes, flag="--shape", metavar="NAME=1x128"
    )
    batch: int | str | None = option(
        None, PORTS, "Take N samples in a call, or any number.", read=read_batch, metavar="N|any"
    )
    length: str | None = option(
        None, PORTS, "Take a text or a sound that is shorter than the model's fixed length.", choices=["any"]
    )
    outputs: Mapping[str, str] = option(
        dict,
        PORTS,
        "Choose or rename the outputs. Any value of the model can be one.",
        read=read_outputs,
        takes=Mapping[str, str] | Sequence[str],
        metavar="NAME[=NEW],...",
    )
    from_stage: int | None = option(
        None,
        PORTS,
        "Start a pipeline at this stage, counted from 1. Its inputs become the model's.",
        bounds=(1, 2**31),
        metavar="N",
    )
    last_token: bool = option(False, PORTS, "Compute a language model's logits for only the last token.")
    io_type: str | None = option(
        None, PORTS, "The type for all float inputs and outputs.", choices=["float32"]
    )
    default: Mapping[str, float] = option(
        dict,
        PORTS,
        "An optional input's value where it is left out.",
        read=read_defaults,
        metavar="NAME=VALUE",
    )

    target: str = option(
        DEFAULT_TARGET,
        TARGET,
        "What to convert for. Default: portable, or the provider that runs it.",
        choices=ALL_TARGETS,
    )
    precision: str | None = option(
        None, TARGET, "fp32, or the source's own types. Default: the target's.", choices=PRECISIONS
    )
    arch: str = option(
        _this_architecture, TARGET, "The cpu target's processor. Default: this one.", choices=ARCHITECTURES
    )
    quantize: str | None = option(
        None, TARGET, "With the cpu target: about a byte a weight, faster, and less exact.", choices=["int8"]
    )
    calibrate: PathLike | None = option(
        None,
        TARGET,
        "Samples, as a folder or a pattern, with which to quantize convolutions too and measure the error.",
        read=read_place,
        metavar="FILES",
    )
    int8_activations: bool = option(
        False, TARGET, "With the cpu target and 4-bit or 8-bit weights: faster, and much less exact."
    )
    tune: bool = option(False, TARGET, "Time the rewrites that do not pay everywhere, and keep the best.")
    without: Sequence[str] = option(
        (), TARGET, "Switch rewrites off. 'mil2onnx rules' lists them.", read=read_rules, metavar="RULE,..."
    )
    tokenizer: PathLike | None = option(
        None, TARGET, "The tokenizer's hub name, or its folder.", metavar="NAME_OR_FOLDER"
    )

    weights: PathLike | None = option(
        None, WEIGHTS, "The weight file, or its folder, if it is not in the model.", metavar="PATH"
    )
    synthetic_weights: bool = option(False, WEIGHTS, "Use random weights, to inspect or benchmark.")
    external_data: bool | None = option(
        None, WEIGHTS, "Where the weights go. Default: by their size.", flag="--external-data/--single-file"
    )
    expand_weights: bool = option(
        False, WEIGHTS, "Store weights dense, in the type that they are computed in."
    )
    keep_compressed: bool = option(
        False, WEIGHTS, "Keep the file small, whatever loading it takes in memory."
    )

    all_functions: bool = False  # A file for each function, sharing one file of weights.
    is_for_running: bool = False  # The file is ours to run, so its size matters less than its loading.
    layers_caches: bool = False  # What runs the file can take each layer of a cache as an input of its own.
    call_shapes: Mapping[str, Sequence[int]] | None = None  # For a provider that needs every size fixed.
    is_plain: bool = False  # Leaves out every rewrite that is only there for speed.
    reading: "InputOptions | None" = None  # How the files of `calibrate` become inputs.
    samples_stamp: str = ""  # Differs once those files change, and so then does the key in the cache.

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], **others: Any) -> Self:
        options = super().from_keywords(keywords, **others)
        if options.calibrate is None:
            return options
        if not options.quantize:
            raise OptionError("`calibrate` applies only with `quantize`")
        stamp = stamp_of_files(os.fspath(options.calibrate))
        return replace(options, reading=InputOptions.from_keywords(keywords), samples_stamp=stamp)

    @classmethod
    def for_converting(cls, keywords: Mapping[str, Any], **others: Any) -> Self:
        """As `from_keywords`, for a command whose only inputs are the files of `calibrate`."""
        options = cls.from_keywords(keywords, **others)
        if options.calibrate is None and (idle := InputOptions.from_keywords(keywords).given):
            raise OptionError(f"`{min(idle)}` applies here only with `calibrate`")
        return options

    def __post_init__(self) -> None:
        clashes = [("weights", "synthetic_weights"), ("function", "all_functions")]
        clashes += [(name, "expand_weights") for name in ("int8_activations", "keep_compressed", "quantize")]
        for first, second in clashes:
            if getattr(self, first) not in (None, False) and getattr(self, second):
                raise OptionError(f"`{first}` and `{second}` exclude each other")

    @property
    def cache_key(self) -> str:
        return ascii(replace(self, weights=self.weights and os.path.realpath(self.weights)))

    def with_default_target(self, target: str) -> "Options":
        return self if "target" in self.given else replace(self, target=target)

    def for_reference(self) -> "Options":
        """The options for a reference: the same inputs and outputs, and no other choice in common."""
        ports = {name: getattr(self, name) for name, _, row in self.rows() if row.section == PORTS}
        return Options(**ports, is_for_running=True, is_plain=True)

    def require_plain_file(self, what: str) -> None:
        if self.target in ENGINE_TARGETS:
            raise Mil2OnnxError(
                f"{what} does not go with the {self.target} target, which is for another engine"
            )


@dataclass(frozen=True, kw_only=True)
class InputOptions(OptionGroup):
    """The options that say how users' files become a model's inputs."""

    fit: str | None = option(
        None,
        MEDIA,
        "How a photo gets the model's size. Default: as its maker did, or as suits its kind.",
        choices=FITS,
    )
    confidence: float | None = option(
        None,
        MEDIA,
        "The least score of a box, for a YOLO with no NMS. Default: 0.25.",
        read=read_number("confidence", most=1),
        metavar="0..1",
    )
    iou: float | None = option(
        None,
        MEDIA,
        "The most overlap of two boxes, for a raw YOLO head. Default: 0.7.",
        read=read_number("iou", most=1),
        metavar="0..1",
    )
    encoding: str | None = option(
        None, "Inputs", "Of tables and text files. Default: Unicode.", read=read_encoding, metavar="NAME"
    )
    sample_rate: int | None = option(
        None,
        MEDIA,
        "The model's, if it does not say. Recordings are resampled.",
        bounds=(1, limits.SAMPLE_RATE),
        metavar="HZ",
    )
    frames: bool = option(False, MEDIA, "Run a long recording window by window.")
    hop: int | None = option(None, MEDIA, "New samples in each window. Default: all.", bounds=(1, 2**31))
    feed_back: Mapping[str, str] = option(
        dict, MEDIA, "Give an output to the next frame as an input.", metavar="OUT=IN"
    )

    def __post_init__(self) -> None:
        if (self.hop or self.feed_back) and not self.frames:
            raise Mil2OnnxError(f"`{'hop' if self.hop else 'feed_back'}` applies only with `frames`")


@dataclass(frozen=True, kw_only=True)
class TextOptions(OptionGroup):
    """The options that say what a text model's outputs mean."""

    pool: str | None = option(
        None,
        "Text",
        "How the tokens' vectors make an embedding. Default: as the model's source records.",
        choices=["mean", "first", "last", "max"],
    )
    labels: Sequence[str] = option(
        (),
        "Text",
        "The classes or tags, in order, if the model lacks them.",
        read=read_labels,
        metavar="NAME,...",
    )


@dataclass(frozen=True, kw_only=True)
class ReplyOptions(OptionGroup):
    """The options that say how a language model's tokens are chosen. None stands for the model's own."""

    temperature: float | None = option(
        None,
        "Replies",
        "0 is greedy. Default: the model's, or 0.",
        read=read_number("temperature"),
        metavar="T",
    )
    top_p: float | None = option(
        None,
        "Replies",
        "Sample from the likeliest tokens, whose chances add up to this.",
        read=read_number("top_p", most=1),
        metavar="P",
    )
    top_k: int | None = option(None, "Replies", "Sample from so many tokens. 0 is all.", bounds=(0, 2**31))
    repetition_penalty: float | None = option(
        None,
        "Replies",
        "Above 1, makes the tokens so far less likely.",
        read=read_number("repetition_penalty", least=0.01, most=100),
        metavar="R",
    )
    seed: int | None = option(None, "Replies", "Makes sampling repeatable.", bounds=(0, 2**64 - 1))
    max_tokens: int | None = option(
        None, "Replies", "The most in a reply. Default: as many as fit.", bounds=(1, 2**31)
    )


@dataclass(frozen=True, kw_only=True)
class ProviderOptions(OptionGroup):
    """The options that an execution provider runs a file with."""

    ep_options: Mapping[str, str] = option(
        dict, PROVIDER, "Passed to the provider.", flag="--ep-option", metavar="KEY=VALUE"
    )
    threads: int | None = option(None, PROVIDER, "CPU threads. Default: one for each core.", bounds=(0, 4096))
    device: int | None = option(None, PROVIDER, "Which GPU, for cuda.", bounds=(0, 4096))
    compute_units: str | None = option(
        None,
        PROVIDER,
        "For coreml. Default: ALL.",
        choices=["ALL", "CPUOnly", "CPUAndGPU", "CPUAndNeuralEngine"],
    )

    profile_prefix: Path | None = None
    optimizes: bool = True
    shares_weights: bool = False  # Other files that are loaded map the same weights.


@dataclass(frozen=True, kw_only=True)
class SessionOptions(ProviderOptions):
    """A provider's options, and those that say when a session leaves that provider."""

    allow_fallback: bool = option(False, PROVIDER, "Run on the CPU if the provider is absent or fails.")
    no_check: bool = option(False, PROVIDER, "Do not compare the first run on a provider with the CPU.")
