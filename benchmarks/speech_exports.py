"""Whisper and Parakeet as their source exports to ONNX, with a greedy decoder around the files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import transformers
from torch import Tensor, nn

Decoder = Callable[[np.ndarray], list[int]]  # From a spectrogram to the tokens.
Model = Callable[..., list[np.ndarray]]


class _Call(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class Exporter:
    """Exports functions of one model, and loads each in plain ONNX Runtime."""

    def __init__(self, model: nn.Module, folder: Path, threads: int) -> None:
        self.model, self._folder, self._options = model, folder, ort.SessionOptions()
        self._options.intra_op_num_threads = threads
        self._options.add_session_config_entry("session.force_spinning_stop", "1")  # As ours have it.

    def load(self, function: Callable[..., Any], *example: Tensor, flexible: dict[int, int]) -> Model:
        """`flexible` has the axis that varies, by the index of its input."""
        path, names = self._folder / f"{function.__name__}.onnx", [f"x{i}" for i in range(len(example))]
        axes = {names[index]: {axis: f"size{index}"} for index, axis in flexible.items()}
        call = _Call(self.model, function).eval()
        torch.onnx.export(call, example, str(path), input_names=names, dynamic_axes=axes, dynamo=False)
        session = ort.InferenceSession(path, self._options, providers=["CPUExecutionProvider"])
        return lambda *arrays: session.run(None, dict(zip(names, arrays)))


def parakeet(exporter: Exporter, example: Tensor) -> Decoder:
    model = exporter.model
    blank, config = model.config.blank_token_id, model.config

    def encode(features: Tensor) -> Tensor:
        return model.get_audio_features(features).pooler_output[0]

    def predict(token: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        said, state = model.decoder.lstm(model.decoder.embedding(token), (h, c))
        return model.decoder.decoder_projector(said)[0, 0], *state

    def join(heard: Tensor, said: Tensor) -> Tensor:
        return model.joint(said, heard)

    zeros = [torch.zeros(config.num_decoder_layers, 1, config.decoder_hidden_size) for _ in range(2)]
    encoder = exporter.load(encode, example, flexible={0: 1})
    predictor = exporter.load(predict, torch.tensor([[blank]]), *zeros, flexible={})
    joint = exporter.load(join, *(x[0, 0] for x in zeros), flexible={})

    def decode(features: np.ndarray) -> list[int]:
        (frames,), frame, tokens = encoder(features), 0, []
        said, *state = predictor(np.array([[blank]]), *(x.numpy() for x in zeros))
        while frame < len(frames) and len(tokens) < config.max_symbols_per_step * len(frames):
            scores, durations = np.split(joint(frames[frame], said)[0], [config.vocab_size])
            token = int(scores.argmax())
            if token != blank:
                tokens.append(token)
                said, *state = predictor(np.array([[token]]), *state)
            frame += max(config.durations[durations.argmax()], token == blank)
        return tokens

    return decode


def whisper(exporter: Exporter, example: Tensor) -> Decoder:
    """The frames' keys and values are computed once, and the cache grows by a token, as in Optimum's."""
    model = exporter.model
    decoder, settings = model.model.decoder, model.generation_config

    def heads(x: Tensor) -> Tensor:
        return x.view(1, -1, model.config.decoder_attention_heads, decoder.layers[0].self_attn.head_dim)

    def pair(attention: Any, x: Tensor) -> list[Tensor]:
        return [heads(each(x)).transpose(1, 2) for each in (attention.k_proj, attention.v_proj)]

    def attend(attention: Any, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = heads(attention.q_proj(x)).transpose(1, 2) * attention.scaling @ keys
        return attention.out_proj((scores.softmax(-1) @ values).reshape(x.shape))

    def encode(features: Tensor) -> list[Tensor]:
        frames = model.model.encoder(features)[0]
        pairs = (pair(layer.encoder_attn, frames) for layer in decoder.layers)
        return [x for keys, values in pairs for x in (keys.transpose(2, 3), values)]

    def step(token: Tensor, place: Tensor, *caches: Tensor) -> list[Tensor]:
        x = decoder.embed_tokens(token) + decoder.embed_positions.weight[place]
        heard, past, present = iter(caches), iter(caches[len(caches) // 2 :]), []
        for layer in decoder.layers:
            y = layer.self_attn_layer_norm(x)
            present += [torch.cat([next(past), new], 2) for new in pair(layer.self_attn, y)]
            x = x + attend(layer.self_attn, y, present[-2].transpose(2, 3), present[-1])
            x = x + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), next(heard), next(heard))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return [model.proj_out(decoder.layer_norm(x))[0, 0], *present]

    heard = encode(example)
    count, one = len(heard), torch.tensor([[1]])
    past = [heard[1][:, :, :3].clone() for _ in heard]
    encoder = exporter.load(encode, example, flexible={})
    growing = dict.fromkeys(range(2 + count, 2 + 2 * count), 2)
    stepper = exporter.load(step, one, one[0].clone(), *heard, *past, flexible=growing)
    prompt = [
        settings.decoder_start_token_id,
        settings.lang_to_id["<|en|>"],
        settings.task_to_id["transcribe"],
    ]

    def decode(features: np.ndarray) -> list[int]:
        frames, cache = encoder(features), [x[:, :, :0].numpy() for x in past]
        tokens, place = [*prompt, settings.no_timestamps_token_id], 0
        while tokens[-1] != settings.eos_token_id and place < model.config.max_target_positions:
            scores, *cache = stepper(np.array([[tokens[place]]]), np.array([place]), *frames, *cache)
            place += 1
            tokens += [int(scores.argmax())] if place == len(tokens) else []
        return tokens

    return decode


FAMILIES: dict[str, tuple[str, Callable[[Exporter, Tensor], Decoder], dict[str, str]]] = {
    "parakeet_tdt": ("ParakeetForTDT", parakeet, {}),
    "whisper": ("WhisperForConditionalGeneration", whisper, {"language": "en"}),
}


def family_of(source: str) -> tuple[Any, Callable[[Exporter, Tensor], Decoder], dict[str, str]]:
    """The source model, what makes its export, and the options of its `generate`."""
    name, export, options = FAMILIES[transformers.AutoConfig.from_pretrained(source).model_type]
    return getattr(transformers, name).from_pretrained(source, dtype=torch.float32).eval(), export, options
