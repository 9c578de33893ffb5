"""Trains a tiny chat model, and exports it in each layout with PyTorch's outputs.

python -m tests.tasks.make_chat_models
"""

import json
import shutil
import tempfile
from pathlib import Path

import coremltools as ct
import numpy as np
import tokenizers
import torch
from torch import nn
from torch.nn import functional as F

OUT = Path(__file__).parent / "chat_models"
WIDTH, HEADS, LAYERS, CONTEXT, WINDOW, BATCH, SLICES = 16, 2, 2, 48, 24, 16, 11
HEAD = WIDTH // HEADS
SPECIAL = ["<eos>", "<end>", "<system>", "<user>", "<assistant>"]
VOCABULARY = len(SPECIAL) + 256
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CONVERSATIONS = [
    ["Hi", "Hello!", "Again", "Hello again."],
    ["Again", "What?"],
    ["Tea?", "Thé ☕"],
    ["Beep", "a\x1b[2J\r\nb"],
    ["Count", "0123456789" * 5],
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.grow, self.shrink = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, mask, cached=lambda _, new: new):
        """`cached` takes 0 or 1 and the new keys or values, and gives all that are attended to."""
        parts = self.project(F.layer_norm(x, [WIDTH])).chunk(3, -1)
        query, *new = (part.reshape(1, -1, HEADS, HEAD).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(query, *(cached(*each) for each in enumerate(new)), mask)
        x = x + self.mix(mixed.transpose(1, 2).reshape(1, -1, WIDTH))
        return x + self.shrink(F.relu(self.grow(F.layer_norm(x, [WIDTH]))))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(LAYERS)), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, window=CONTEXT):
        """The reference, with no cache. The first layer sees only the last `window` tokens."""
        hidden = torch.full((ids.shape[1],) * 2, -torch.inf)
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        for block, reach in zip(self.blocks, (window, CONTEXT)):
            x = block(x, hidden.triu(1) + hidden.tril(-reach))
        return self.head(x)


class Export(nn.Module):
    """Traces `call(self, *inputs)`, with states of the given shapes."""

    def __init__(self, network, call, states):
        super().__init__()
        self.network, self.call = network, call
        for name, shape in states.items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, *inputs):
        return self.call(self, *inputs)


def export(network, call, example, outputs, shapes=None, **states):
    traced = torch.jit.trace(Export(network, call, states).eval(), tuple(example.values()), check_trace=False)
    inputs = [
        ct.TensorType(
            name, (shapes or {}).get(name, x.shape), np.float16 if x.is_floating_point() else np.int32
        )
        for name, x in example.items()
    ]
    return ct.convert(
        traced,
        inputs=inputs,
        outputs=[ct.TensorType(name) for name in outputs],
        states=[
            ct.StateType(ct.TensorType(shape=shape, dtype=np.float16), name) for name, shape in states.items()
        ],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )


def save_functions(path, **functions):
    with tempfile.TemporaryDirectory() as scratch:
        described = ct.utils.MultiFunctionDescriptor()
        for name, model in functions.items():
            model.save(f"{scratch}/{name}.mlpackage")
            described.add_function(f"{scratch}/{name}.mlpackage", "main", name)
        described.default_function_name = "infer"
        path.parent.mkdir(exist_ok=True)
        ct.utils.save_multifunction(described, str(path))


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def cache(layers, rows=CONTEXT):
    return 2 * layers, HEADS, rows, HEAD


def writing(state, layer, start, end, rows):
    """Writes a layer's new rows from `start` to `end`, and reads its first `rows`."""

    def cached(kind, new):
        index = 2 * layer + kind
        state[index : index + 1, :, start:end] = new
        return state[index : index + 1, :, :rows]

    return cached


def make_stateful(network):
    def call(self, ids, mask):
        end = mask.shape[-1]
        start = end - ids.shape[-1]
        x = network.words(ids) + network.places.weight[start:end]
        for layer, block in enumerate(network.blocks):
            x = block(x, mask, writing(self.cache, layer, start, end, end))
        return network.head(x)

    new, seen = ct.RangeDim(1, CONTEXT), ct.RangeDim(1, CONTEXT)
    example = {"inputIds": ints(1, 2), "causalMask": torch.zeros(1, 1, 2, 5)}
    shapes = {"inputIds": (1, new), "causalMask": (1, 1, new, seen)}
    export(network, call, example, ["logits"], shapes, cache=cache(LAYERS)).save(
        str(OUT / "stateful.mlpackage")
    )


def make_stateless(network):
    def call(_, ids, real):
        mask = torch.full((CONTEXT, CONTEXT), -1e4).triu(1) + (real[:, None, None] - 1) * 1e4
        x = network.words(ids) + network.places.weight
        for block in network.blocks:
            x = block(x, mask)
        return network.head(x)

    example = {"inputIds": ints(1, CONTEXT), "attentionMask": ints(1, CONTEXT)}
    export(network, call, example, ["logits"]).save(str(OUT / "stateless.mlpackage"))


def make_blended(network):
    """It takes one token, and its arithmetic on the mask turns minus infinity into NaN."""

    def call(self, ids, position, mask, chosen):
        def blend(layer):
            def cached(kind, new):
                state = getattr(self, f"cache{2 * layer + kind}")
                state[:] = state * (1 - chosen) + new * chosen
                return state

            return cached

        x = network.words(ids) + network.places(position)
        for layer, block in enumerate(network.blocks):
            x = block(x, mask - mask * 0.5, blend(layer))
        return network.head(x)

    example = {"input_ids": ints(1, 1), "position_ids": ints(1), "causal_mask": torch.zeros(1, 1, 1, CONTEXT)}
    example["update_mask"] = torch.zeros(1, 1, CONTEXT, 1)
    states = {f"cache{index}": (1, HEADS, CONTEXT, HEAD) for index in range(2 * LAYERS)}
    export(network, call, example, ["logits"], **states).save(str(OUT / "blended.mlpackage"))


def make_recurrent(network):
    """Its state is a running sum, which no mask can take a token out of."""

    def call(self, ids):
        self.total[:] = self.total + network.words(ids)
        return network.head(self.total / 8)

    example = {"input_ids": ints(1, 1)}
    export(network, call, example, ["logits"], total=(1, 1, WIDTH)).save(str(OUT / "recurrent.mlpackage"))


def placing(count):
    mask = torch.zeros(1, 1, count, CONTEXT)
    return {"position_ids": ints(count), "causal_mask": mask, "current_pos": ints(1)}


def make_chunks(network):
    def chunk(layer, count):
        def call(self, x, positions, mask, at):
            x = x if layer else x + network.places(positions)
            x = network.blocks[layer](x, mask, writing(self.kv_cache_0, layer, at, at + count, CONTEXT))
            return x[:, :1] if layer == LAYERS - 1 else x

        example = {"hidden_states": torch.zeros(1, count, WIDTH), **placing(count)}
        return export(network, call, example, ["output_hidden_states"], kv_cache_0=cache(LAYERS))

    folder = OUT / "chunks"
    for layer in range(LAYERS):
        path = folder / f"tiny_FFN_PF_chunk_0{layer + 1}of0{LAYERS}.mlpackage"
        save_functions(path, infer=chunk(layer, 1), prefill=chunk(layer, BATCH))
    shapes = {"input_ids": ct.EnumeratedShapes([(1, 1), (1, BATCH)])}
    embedding = export(
        network, lambda _, x: network.words(x), {"input_ids": ints(1, 1)}, ["hidden_states"], shapes
    )
    embedding.save(str(folder / "tiny_embeddings.mlpackage"))
    names, example = (
        [f"logits{index + 1}" for index in range(SLICES)],
        {"hidden_states": torch.zeros(1, 1, WIDTH)},
    )
    head = export(network, lambda _, x: network.head(x).chunk(SLICES, -1), example, names)
    head.save(str(folder / "tiny_lm_head.mlpackage"))


def make_monolithic(network):
    """Its first layer has a sliding window, and it gives only the best token of each of two slices."""

    def function(count, rotates=False):
        def call(self, ids, positions, mask, at):
            def shift(kind, new):
                self.local[kind : kind + 1] = torch.cat([self.local[kind : kind + 1, :, 1:], new], 2)
                return self.local[kind : kind + 1]

            x = network.words(ids) + network.places(positions)
            x = network.blocks[0](
                x, mask[..., :WINDOW], shift if rotates else writing(self.local, 0, at, at + count, WINDOW)
            )
            x = network.blocks[1](x, mask, writing(self.whole, 0, at, at + count, CONTEXT))
            if count > 1:
                return x[:, :1]
            slices = network.head(x)[0, 0].chunk(2)
            return torch.stack([each.argmax() for each in slices]), torch.stack(
                [each.max() for each in slices]
            )

        outputs = ["output_hidden_states"] if count > 1 else ["argmax_idx", "argmax_val"]
        example = {"input_ids": ints(1, count), **placing(count)}
        return export(network, call, example, outputs, local=cache(1, WINDOW), whole=cache(1))

    path = OUT / "monolithic.mlpackage"
    save_functions(path, infer=function(1), prefill=function(BATCH), infer_rotate=function(1, rotates=True))


def make_tokenizer():
    """A token for each byte. Only the template says that a reply stops at <end>."""
    pieces = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(OUT / "tokenizer.json"), pretty=False)
    (OUT / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": TEMPLATE}))
    return tokenizer


def trained(tokenizer):
    """A network whose greedy replies are those of `CONVERSATIONS`."""
    roles = ["user", "assistant"] * 2
    texts = ["".join(f"<{role}>{text}<end>" for role, text in zip(roles, each)) for each in CONVERSATIONS]
    texts = [torch.tensor([tokenizer.encode(text).ids[: CONTEXT + 1]]) for text in texts]
    torch.manual_seed(0)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        sum(F.cross_entropy(network(ids[:, :-1])[0], ids[0, 1:]) for ids in texts).backward()
        optimizer.step()
    network.half().float().requires_grad_(False)
    assert all((network(ids[:, :-1]).argmax(-1) == ids[:, 1:])[0, 1:].all() for ids in texts)
    return network


def main():
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    network = trained(make_tokenizer())
    ids = torch.randint(VOCABULARY, (1, CONTEXT))
    logits = {"logits": network(ids), "windowed": network(ids, WINDOW)}
    logits["recurrent"] = network.head(network.words(ids).cumsum(1) / 8)
    np.savez_compressed(OUT / "expected.npz", ids=ids[0], **{name: x[0].half() for name, x in logits.items()})
    for make in make_stateful, make_stateless, make_blended, make_recurrent, make_chunks, make_monolithic:
        make(network)


if __name__ == "__main__":
    main()
