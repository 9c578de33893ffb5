"""Tiny PyTorch networks in the shapes that real apps ship. Their weights are random."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HEADS, VOCABULARY = 32, 4, 100


def _heads(x: Tensor, size: int = WIDTH // HEADS) -> Tensor:
    return x.view(1, -1, x.shape[-1] // size, size).transpose(1, 2)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(32, WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.grow, self.shrink = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def encode(self, ids: Tensor, keep: Tensor) -> Tensor:
        length = ids.shape[1]
        x = self.words(ids) + self.positions.weight[:length]
        hidden = 1 - keep[:, None, None, :].expand(1, 1, length, length)
        mask = hidden.masked_fill(hidden.bool(), -torch.inf)
        mixed = F.scaled_dot_product_attention(
            *(_heads(p(x)) for p in (self.query, self.key, self.value)), mask
        )
        x = self.norm1(x + self.mix(mixed.transpose(1, 2).reshape(1, -1, WIDTH)))
        return self.norm2(x + self.shrink(F.gelu(self.grow(x))))


class Embedder(Transformer):
    """Token ids to a unit vector. Id 0 is padding."""

    def forward(self, input_ids: Tensor) -> Tensor:
        keep = (input_ids != 0).float()
        return F.normalize(
            (self.encode(input_ids, keep) * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)
        )


class Tagger(Transformer):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.head(self.encode(input_ids, attention_mask.float()))


class Prologue(nn.Module):
    """What an LLM does before its first layer: embeddings, rotary angles and a causal mask."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.register_buffer("angles", torch.randn(16, 8))

    def forward(self, input_ids: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        positions = torch.arange(-4, 0, dtype=torch.int32) + length
        visible = torch.arange(16, dtype=torch.int32) <= positions[:, None]
        mask = torch.where(visible, torch.tensor(0.0), torch.tensor(-torch.inf))
        return self.words(input_ids).transpose(1, 2), F.embedding(positions, self.angles), mask


class Joint(nn.Module):
    """The joint network of an RNN transducer."""

    def __init__(self, audio: int = 24, text: int = 12, width: int = 16, words: int = 10) -> None:
        super().__init__()
        self.audio, self.text = nn.Linear(audio, width), nn.Linear(text, width)
        self.out = nn.Linear(width, words)

    def forward(self, frames: Tensor, tokens: Tensor) -> Tensor:
        return self.out(
            (self.audio(frames).unsqueeze(2) + self.text(tokens).unsqueeze(1)).relu()
        ).log_softmax(-1)


class Decoder(nn.Module):
    """An upsampling residual block, styled by adaptive instance normalisation."""

    def __init__(self, inputs: int = 18, outputs: int = 16) -> None:
        super().__init__()
        self.style1, self.style2 = nn.Linear(8, 2 * inputs), nn.Linear(8, 2 * outputs)
        self.up = nn.ConvTranspose1d(inputs, inputs, 3, stride=2, padding=1, output_padding=1, groups=inputs)
        self.conv1, self.conv2 = (nn.Conv1d(width, outputs, 3, padding=1) for width in (inputs, outputs))
        self.skip = nn.Conv1d(inputs, outputs, 1, bias=False)

    @staticmethod
    def adain(x: Tensor, style: Tensor) -> Tensor:
        gamma, beta = style.view(1, -1, 1).chunk(2, dim=1)
        return F.leaky_relu((1 + gamma) * F.instance_norm(x) + beta, 0.25)

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        x = self.conv1(self.up(self.adain(features, self.style1(style))))
        x = self.conv2(self.adain(x, self.style2(style)))
        return x + self.skip(F.interpolate(features, scale_factor=2))


class Classifier(nn.Module):
    """Says which of red, green and blue an image has most of."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, bias=False)
        self.conv.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 3, 3) / 512

    def forward(self, image: Tensor) -> Tensor:
        return F.max_pool2d(self.conv(image).relu(), 2).mean((2, 3)).softmax(-1)


class Detector(nn.Module):
    """Scores a grid of overlapping boxes for how red, green and blue they are."""

    def __init__(self) -> None:
        super().__init__()
        centres = torch.arange(2, 15) / 16
        y, x = torch.meshgrid(centres, centres, indexing="ij")
        self.register_buffer("boxes", torch.stack([x, y, x * 0 + 0.25, x * 0 + 0.25], -1).view(-1, 4))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        scores = (F.avg_pool2d(image, 8, stride=2) / 256).view(3, -1).T
        return scores, self.boxes + 0 * scores[:, :1]


class VoiceDetector(nn.Module):
    """Takes loudness for speech. It smooths that over the frames, and passes its state on as a tensor."""

    def forward(self, audio: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        level = (level + audio.abs().mean(-1)) / 2
        return torch.sigmoid(128 * level - 4), level


class LanguageModel(nn.Module):
    """Two layers with grouped-query attention, whose key-value cache is state."""

    LAYERS, CONTEXT, HEAD = 2, 16, 8

    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        sizes = {"query": WIDTH, "key": WIDTH // 2, "value": WIDTH // 2, "mix": WIDTH}
        self.layers = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(WIDTH, size, bias=False) for name, size in sizes.items()})
            for _ in range(self.LAYERS)
        )
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(self.LAYERS, 1, HEADS // 2, self.CONTEXT, self.HEAD))
        # Whole steps from -7 to 7, so that 4-bit quantisation loses nothing.
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.weight.data = torch.randint(-7, 8, module.weight.shape) / 32
                module.weight.data[:, ::16] = 7 / 32

    def forward(self, input_ids: Tensor, causal_mask: Tensor) -> Tensor:
        end = causal_mask.shape[-1]
        start = end - input_ids.shape[-1]
        x = self.words(input_ids)
        for i, layer in enumerate(self.layers):
            normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
            self.keys[i, :, :, start:end] = _heads(layer["key"](normed))
            self.values[i, :, :, start:end] = _heads(layer["value"](normed))
            key, value = (
                cache[i, :, :, :end]
                .unsqueeze(2)
                .expand(1, HEADS // 2, 2, end, self.HEAD)
                .reshape(1, HEADS, end, self.HEAD)
                for cache in (self.keys, self.values)
            )
            mixed = F.scaled_dot_product_attention(_heads(layer["query"](normed)), key, value, causal_mask)
            x = x + layer["mix"](mixed.transpose(1, 2).reshape(1, -1, WIDTH))
        return self.head(x)
