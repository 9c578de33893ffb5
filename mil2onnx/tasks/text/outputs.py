"""Which output of a text model is its result, and what that result is."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.types import Array
from mil2onnx.sources.tokenizer import POOLING_FILE, TokenizerFiles
from mil2onnx.tasks.text.inputs import Sizes

Kind: TypeAlias = Literal["embedding", "labels", "entities"]

_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "first": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(0),
}
# As sentence-transformers names them, in its older and its newer files.
_RECORDED_POOLINGS = {
    "mean_tokens": "mean",
    "cls_token": "first",
    "max_tokens": "max",
    "mean": "mean",
    "cls": "first",
    "max": "max",
    "lasttoken": "last",
}
_TASK_KEY = "co.huggingface.exporters.task"
_LABEL_KEYS = ("classes", "labels", "id2label")
_SCORES_NAME = "logit|score|prob"
_LEAST_EMBEDDING_WIDTH = 16


@dataclass(frozen=True)
class Output:
    """An output with one vector for each text, or with `token_axis`, one for each token."""

    port: Port
    is_batched: bool
    token_axis: int | None
    width: int | str

    def is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.port.name, re.IGNORECASE))

    def of_text(self, arrays: Mapping[str, Array], row: int, places: slice) -> Array:
        """A vector, or a matrix without the rows of padding."""
        array = arrays[self.port.name]
        array = array[row : row + 1] if self.is_batched else array
        if self.token_axis is None:
            return array.ravel().astype(np.float32)
        tokens = np.moveaxis(array, self.token_axis, 0)[places]
        return tokens.reshape(len(tokens), -1).astype(np.float32)


@dataclass(frozen=True)
class Reading:
    """How a model's result is got from its outputs."""

    kind: Kind
    output: Output
    labels: Sequence[str | int] = ()
    pool: str | None = None
    normalizes: bool = False

    def embedding(self, values: Array) -> Array:
        vector = _POOLINGS[self.pool](values) if self.pool else values
        return vector / max(float(np.linalg.norm(vector)), 1e-12) if self.normalizes else vector


def find_reading(
    interface: Interface, sizes: Sizes, files: TokenizerFiles, pool: str | None, labels: Sequence[str]
) -> Reading:
    """Refuses a model whose result could be read in more than one way."""
    outputs = [output for port in interface.outputs if (output := _output(port, sizes))]
    vectors = [output for output in outputs if output.token_axis is None]
    by_token = [output for output in outputs if output.token_axis is not None]
    if not outputs:
        raise Mil2OnnxError("no output of the model has a vector for a text, or one for each token")
    if pool:
        if not by_token:
            raise Mil2OnnxError("`pool` cannot apply: the model gives one vector for a text already")
        return _pooled(by_token, pool, files)

    names = labels or interface.labels or _recorded_labels(interface, files)
    if scores := [output for output in outputs if output.width == len(names)]:
        chosen = _one_of([x for x in scores if x.port.role == "probabilities"] or scores, _SCORES_NAME)
        return Reading("labels" if chosen.token_axis is None else "entities", chosen, names)
    if labels:
        widths = listing(f"{output.port.name} has {output.width}" for output in outputs)
        raise Mil2OnnxError(f"`labels` has {len(labels)} names, and no output has as many scores: {widths}")

    task = interface.user_metadata.get(_TASK_KEY, "")
    if not by_token:
        chosen = _one_of(vectors, f"embed|{_SCORES_NAME}")
        return Reading("labels" if _has_scores(chosen, task) else "embedding", chosen)
    # Beside the tokens' vectors, BERT gives a "pooler output", which is not the embedding of the text.
    if embeddings := [output for output in vectors if output.is_named("embed")]:
        return Reading("embedding", _one_of(embeddings, "sentence|text"))
    if scores := [output for output in vectors if output.is_named(_SCORES_NAME)]:
        return Reading("labels", _one_of(scores, _SCORES_NAME))
    if all(_has_scores(output, task) for output in by_token):
        raise Mil2OnnxError(
            f"the model gives scores for each token ({listing(x.port.name for x in by_token)}), "
            "and does not say of what: for a tagger, name its tags in order with `labels`"
        )
    if recorded := _recorded_pooling(files):
        return _pooled(by_token, recorded, files)
    others = f", or take {listing(x.port.name for x in vectors)} as it is with `outputs`" if vectors else ""
    raise Mil2OnnxError(
        "the model gives a vector for each token, and nothing says how they make one for the text: "
        f"give the `pool` that it was trained with ({listing(_POOLINGS)}){others}"
    )


def _output(port: Port, sizes: Sizes) -> Output | None:
    if not port.dtype.startswith("float") or port.color:
        return None
    is_batched = sizes.is_batched and port.shape[:1] not in ((), (1,))
    axes = [axis for axis, size in enumerate(port.shape) if size != 1 and (axis or not is_batched)]
    if len(axes) < 2:
        return Output(port, is_batched, None, port.shape[axes[0]] if axes else 1)
    # The Neural Engine's layout is [batch, width, 1, tokens].
    first, second = reversed(axes[-2:]) if len(port.shape) == 4 and port.shape[2] == 1 else axes[-2:]
    for tokens, width in ((first, second), (second, first)):
        size = port.shape[tokens]
        if len(axes) == 2 and (isinstance(size, str) or (sizes.is_fixed and size == sizes.longest)):
            return Output(port, is_batched, tokens, port.shape[width])
    return None


def _one_of(outputs: Sequence[Output], pattern: str) -> Output:
    """The only output, or the only one with such a name."""
    for found in (outputs, [output for output in outputs if output.is_named(pattern)]):
        if len(found) == 1:
            return found[0]
    names = listing(output.port.name for output in outputs)
    raise Mil2OnnxError(f"cannot tell which output is the result: choose one of {names} with `outputs`")


def _has_scores(output: Output, task: str) -> bool:
    if output.is_named("embed|hidden"):
        return False
    is_narrow = isinstance(output.width, int) and output.width < _LEAST_EMBEDDING_WIDTH
    return is_narrow or output.is_named(_SCORES_NAME) or task.endswith("classification")


def _pooled(by_token: Sequence[Output], pool: str, files: TokenizerFiles) -> Reading:
    output = _one_of(by_token, "last_?hidden|token_?embed")
    return Reading("embedding", output, pool=pool, normalizes="Normalize" in _recorded_steps(files))


def _recorded_steps(files: TokenizerFiles) -> list[str]:
    """The modules of a sentence-transformers model, by their classes' names."""
    modules = files.settings.get("modules.json", ())
    return [str(each.get("type")).rpartition(".")[2] for each in modules if isinstance(each, dict)]


def _recorded_pooling(files: TokenizerFiles) -> str | None:
    if (settings := files.settings.get(POOLING_FILE)) is None:
        return None
    if others := set(_recorded_steps(files)) - {"Transformer", "Pooling", "Normalize"}:
        raise Mil2OnnxError(
            f"by {files.origin}, an embedding also takes the step {listing(sorted(others))}, "
            "which the model lacks: export it with that step, or give `pool` to do without"
        )
    modes = [key.removeprefix("pooling_mode_") for key in settings if "_mode_" in key and settings[key]]
    mode = str(settings.get("pooling_mode") or " and ".join(modes))
    if mode not in _RECORDED_POOLINGS:
        raise Mil2OnnxError(f"by {files.origin}, the pooling is '{printable(mode)}', which `pool` lacks")
    return _RECORDED_POOLINGS[mode]


def _recorded_labels(interface: Interface, files: TokenizerFiles) -> list[str]:
    """From the model's metadata, as a list with commas or as JSON, or else from its source's config.json."""
    found: Any = files.settings.get("config.json", {}).get("id2label")
    if text := next(filter(None, map(interface.user_metadata.get, _LABEL_KEYS)), None):
        found = [name.strip() for name in text.split(",")]
        with suppress(ValueError, RecursionError):
            found = json.loads(text)
    if isinstance(found, dict):
        found = [found.get(str(index)) for index in range(len(found))]
    return list(map(str, found)) if isinstance(found, list) and None not in found else []


def find_activation(
    reading: Reading, samples: Sequence[Array], files: TokenizerFiles
) -> Callable[[Array], Array]:
    """What makes probabilities of the model's scores. `samples` are its scores for a few texts."""
    scores = np.vstack(samples)
    is_bounded = bool(((scores >= 0) & (scores <= 1)).all())
    sums_to_one = np.allclose(scores.sum(-1), 1, atol=0.01)
    problem = files.settings.get("config.json", {}).get("problem_type")
    if problem == "regression" or (is_bounded and (sums_to_one or not reading.output.is_named("logit"))):
        return lambda x: x
    return _sigmoid if problem == "multi_label_classification" or scores.shape[-1] == 1 else _softmax


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
