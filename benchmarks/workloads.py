"""The models that are timed: each as PyTorch has it, and exported to Core ML."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
from torch import Tensor, nn

from models import architectures, recipes


@dataclass(frozen=True)
class Workload:
    title: str
    module: nn.Module
    inputs: dict[str, Tensor]
    package: Path
    unpadded: dict[str, Tensor] | None = None  # For the peers, which take any length.


def exported(name: str, export: Callable[[], Any]) -> Path:
    path = recipes.OUTPUT / f"{name}.mlpackage"
    if not path.exists():
        export().save(str(path))
    return path


def minilm() -> Workload:
    module = recipes.SentenceEmbedder("sentence-transformers/all-MiniLM-L6-v2").eval()
    ids = torch.randint(1000, 20000, (1, 128), dtype=torch.int32)
    return Workload("MiniLM, 128 tokens", module, {"input_ids": ids}, exported("minilm", recipes.minilm))


class PaddedEmbedder(recipes.SentenceEmbedder):
    """Takes the mean over the tokens whose id is not 0."""

    def forward(self, input_ids: Tensor) -> Tensor:
        mask = (input_ids != 0).float()
        total = (self.network(input_ids, mask)[0] * mask.unsqueeze(-1)).sum(1)
        return total / mask.sum(1, keepdim=True)


def padded_minilm() -> Workload:
    module = PaddedEmbedder("sentence-transformers/all-MiniLM-L6-v2").eval()
    ids = torch.randint(1000, 20000, (1, 128), dtype=torch.int32)
    ids[:, 24:] = 0
    types = [ct.TensorType("input_ids", ids.shape, np.int32)]
    package = exported("padded_minilm", lambda: recipes.to_core_ml(module, [ids], inputs=types))
    title = "MiniLM, 24 tokens, which only the Core ML model pads to 128"
    return Workload(title, module, {"input_ids": ids}, package, {"input_ids": ids[:, :24].clone()})


def joint() -> Workload:
    """The example joint at the width of a speech recogniser's, with random weights."""
    module = architectures.Joint(1024, 640, 640, 1030).eval()
    inputs = {"frames": torch.randn(1, 500, 1024), "tokens": torch.randn(1, 6, 640)}
    ports = {
        "inputs": [
            ct.TensorType(name, (1, ct.RangeDim(1, 2048), x.shape[2]), np.float32)
            for name, x in inputs.items()
        ],
        "outputs": [ct.TensorType("logits", dtype=np.float32)],
    }
    package = exported("joint", lambda: recipes.to_core_ml(module, list(inputs.values()), **ports))
    return Workload("RNN-T joint, 500 frames by 6 tokens", module, inputs, package)


def resnet() -> Workload:
    module, image = recipes.PhotoClassifier("microsoft/resnet-50").eval(), torch.rand(1, 3, 224, 224) * 255
    return Workload("ResNet-50", module, {"image": image}, exported("resnet", recipes.resnet))


def decoder() -> Workload:
    """The example block at the width of a speech decoder, with random weights."""
    module = architectures.Decoder(1090, 1024).eval()
    inputs = {"features": torch.randn(1, 1090, 100), "style": torch.randn(1, 8)}
    types = [ct.TensorType("features", (1, 1090, ct.RangeDim(1, 2048, 100))), ct.TensorType("style", (1, 8))]
    package = exported("decoder", lambda: recipes.to_core_ml(module, list(inputs.values()), inputs=types))
    return Workload("AdaIN block, 100 frames", module, inputs, package)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    each.__name__: each for each in (minilm, padded_minilm, joint, resnet, decoder)
}
