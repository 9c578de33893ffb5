"""The calls that `selftest` makes, and what each must give.

examples.zip is a copy of the checkout's `models`, which `python -m scripts.bundle_examples` makes.
The expected values are PyTorch's, but for the detector's: those are the squares drawn in its picture.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil2onnx.media.array_files import read_arrays
from mil2onnx.mil.types import Array

ARCHIVE = Path(__file__).with_name("examples.zip")


@dataclass(frozen=True)
class Call:
    inputs: dict[str, Array]
    expected: dict[str, Array]


def _token_by_token(whole: Call) -> list[Call]:
    """Cuts a call into a prompt of three tokens and then single ones, so each needs the last's state."""
    ids, mask, logits = whole.inputs["input_ids"], whole.inputs["causal_mask"], whole.expected["logits"]
    ends = range(3, ids.shape[1] + 1)
    return [
        Call(
            {"input_ids": ids[:, start:end], "causal_mask": mask[..., start:end, :end]},
            {"logits": logits[:, start:end]},
        )
        for start, end in zip((0, *ends), ends)
    ]


def _with_a_black_picture(whole: Call) -> list[Call]:
    """Puts a call on a black picture first. It finds nothing, so the provider meets empty tensors."""
    black = {name: np.zeros_like(array) for name, array in whole.inputs.items()}
    return [Call(black, {name: array[:0] for name, array in whole.expected.items()}), whole]


_MODELS = ("classifier", "decoder", "detector", "embedder", "joint", "llm", "prologue", "tagger", "vad")
_SEQUENCES = {
    "detector, black picture": ("detector", _with_a_black_picture),
    "llm, token by token": ("llm", _token_by_token),
}
NAMES = sorted((*_MODELS, *_SEQUENCES))


def load(name: str, folder: Path) -> tuple[Path, list[Call]]:
    """An example's model, and the calls that one session makes in turn. `folder` is the archive's."""
    model, calls_from = _SEQUENCES.get(name, (name, lambda whole: [whole]))
    inputs, expected = (read_arrays(folder / f"cases/{model}.{part}.npz") for part in ("inputs", "expected"))
    (source,) = folder.glob(f"{model}.ml*")
    return source, calls_from(Call(inputs, expected))
