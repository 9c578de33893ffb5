"""Exports real pretrained models to Core ML, on any system, into models/exported.

pip install -r models/requirements.txt && python -m models.recipes [NAME...]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

OUTPUT = Path(__file__).parent / "exported"
CONTEXT = 4096


def to_core_ml(module: nn.Module, example: list[Tensor], **options: Any) -> Any:
    traced = torch.jit.trace(module.eval(), example, check_trace=False)
    return ct.convert(traced, minimum_deployment_target=ct.target.iOS18, skip_model_load=True, **options)


class PhotoClassifier(nn.Module):
    def __init__(self, repository: str) -> None:
        super().__init__()
        self.network = transformers.AutoModelForImageClassification.from_pretrained(repository)
        pixels = transformers.AutoImageProcessor.from_pretrained(repository)
        self.mean, self.deviation = (
            255 * torch.tensor(v).view(3, 1, 1) for v in (pixels.image_mean, pixels.image_std)
        )

    def forward(self, image: Tensor) -> Tensor:
        return F.softmax(self.network((image - self.mean) / self.deviation).logits, 1)


def resnet() -> Any:
    """Microsoft's ResNet-50 (Apache-2.0): an image in, ImageNet labels out."""
    module, image = PhotoClassifier("microsoft/resnet-50"), torch.zeros(1, 3, 224, 224)
    labels = ct.ClassifierConfig([name for _, name in sorted(module.network.config.id2label.items())])
    return to_core_ml(module, [image], inputs=[ct.ImageType("image", image.shape)], classifier_config=labels)


class SentenceEmbedder(nn.Module):
    def __init__(self, repository: str) -> None:
        super().__init__()
        self.network = transformers.AutoModel.from_pretrained(repository)

    def forward(self, input_ids: Tensor) -> Tensor:
        return F.normalize(self.network(input_ids, torch.ones_like(input_ids))[0].mean(1))


def minilm() -> Any:
    """The sentence-transformers all-MiniLM-L6-v2 (Apache-2.0): up to 256 token ids in, a unit vector out."""
    return to_core_ml(
        SentenceEmbedder("sentence-transformers/all-MiniLM-L6-v2"),
        [torch.ones(1, 16, dtype=torch.int32)],
        inputs=[ct.TensorType("input_ids", (1, ct.RangeDim(1, 256, 16)), np.int32)],
        outputs=[ct.TensorType("embedding", dtype=np.float32)],
    )


class StatefulDecoder(nn.Module):
    """A Llama-style model. The mask's width says how many tokens there are, the new ones included."""

    def __init__(self, repository: str) -> None:
        super().__init__()
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            repository, torch_dtype=torch.float32
        )
        # A copy of its own lets the last layer be quantised apart from the embedding.
        self.network.lm_head.weight = nn.Parameter(self.network.lm_head.weight.clone())
        config = self.network.config
        self.width, self.groups = config.head_dim, config.num_key_value_heads
        for name in ("keys", "values"):
            self.register_buffer(
                name, torch.zeros(config.num_hidden_layers, 1, self.groups, CONTEXT, self.width)
            )
        rates = config.rope_theta ** -(torch.arange(0, self.width, 2) / self.width)
        angles = torch.outer(torch.arange(CONTEXT), rates).repeat(1, 2)
        self.cosines, self.sines = angles.cos(), angles.sin()

    def heads(self, projection: nn.Linear, x: Tensor, places: slice | None = None) -> Tensor:
        """Rotated by their places in the text, if those are given."""
        x = (
            projection(x)
            .reshape(1, -1, projection.out_features // self.width, self.width)
            .permute(0, 2, 1, 3)
        )
        if places is None:
            return x
        front, back = x.chunk(2, -1)
        return x * self.cosines[places] + torch.cat([-back, front], -1) * self.sines[places]

    def forward(self, input_ids: Tensor, causal_mask: Tensor) -> Tensor:
        body, seen = self.network.model, causal_mask.shape[3]
        new, hidden = slice(seen - input_ids.shape[1], seen), body.embed_tokens(input_ids)
        for depth, block in enumerate(body.layers):
            weights, x = block.self_attn, block.input_layernorm(hidden)
            self.keys[depth, :, :, new] = self.heads(weights.k_proj, x, new)
            self.values[depth, :, :, new] = self.heads(weights.v_proj, x)
            count = weights.o_proj.in_features // self.width
            past = [
                cache[depth, :, :, None, :seen]
                .expand(1, self.groups, count // self.groups, seen, self.width)
                .reshape(1, count, seen, self.width)
                for cache in (self.keys, self.values)
            ]
            context = F.scaled_dot_product_attention(self.heads(weights.q_proj, x, new), *past, causal_mask)
            hidden = hidden + weights.o_proj(context.permute(0, 2, 1, 3).reshape(1, -1, count * self.width))
            hidden = hidden + block.mlp(block.post_attention_layernorm(hidden))
        return self.network.lm_head(body.norm(hidden[:, -1]))


def smollm(**options: Any) -> Any:
    """Hugging Face's SmolLM2-135M-Instruct (Apache-2.0), with its key-value cache as state."""
    module = StatefulDecoder("HuggingFaceTB/SmolLM2-135M-Instruct")
    new, seen = ct.RangeDim(1, CONTEXT), ct.RangeDim(1, CONTEXT)
    cache = ct.TensorType(shape=module.keys.shape, dtype=np.float16)
    return to_core_ml(
        module,
        [torch.ones(1, 2, dtype=torch.int32), torch.zeros(1, 1, 2, 5)],
        inputs=[
            ct.TensorType("input_ids", (1, new), np.int32),
            ct.TensorType("causal_mask", (1, 1, new, seen)),
        ],
        outputs=[ct.TensorType("logits")],
        states=[ct.StateType(cache, "keys"), ct.StateType(cache, "values")],
        **options,
    )


def smollm_int4() -> Any:
    """The same with 4-bit linear layers, in blocks of 32."""
    compress = ct.optimize.coreml
    int4 = compress.OpLinearQuantizerConfig(dtype="int4", granularity="per_block", block_size=32)
    model = smollm(pass_pipeline=_keeping_copies())
    return compress.linear_quantize_weights(
        model, compress.OptimizationConfig(op_type_configs={"linear": int4})
    )


def _keeping_copies() -> Any:
    passes = ct.PassPipeline.DEFAULT
    passes.remove_passes({"common::const_deduplication"})
    return passes


RECIPES: dict[str, Callable[[], Any]] = {
    recipe.__name__: recipe for recipe in (resnet, minilm, smollm, smollm_int4)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Default: all of {', '.join(RECIPES)}.")
    for name in parser.parse_args().names or RECIPES:
        if name not in RECIPES:
            parser.error(f"there is no recipe '{name}'")
        with torch.no_grad():
            RECIPES[name]().save(str(OUTPUT / f"{name}.mlpackage"))
        print(OUTPUT / f"{name}.mlpackage")
