"""Makes the tiny speech models, in their published layouts, and records what PyTorch hears with each.

python -m tests.tasks.make_speech_models

They are programmed and not trained. Each reads its masks, lengths and caches as a real one does, so a caller
that gets those wrong gets other words.
"""

import json
import shutil

import coremltools as ct
import numpy as np
import tokenizers
import torch
import torch.nn.functional as F

from tests.tasks.tones import GERMAN, MODELS, RATE, SAMPLE, WORDS, spoken

HOP, FRAMES, PADDED_FRAMES, COLUMNS = 160, 400, 416, 16
WINDOW = HOP * FRAMES
SPECIAL = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "nospeech",
    "notimestamps",
]
END, START, EN, DE, _, TRANSCRIBE, NO_SPEECH, _, FIRST_TIME = range(8, 17)
BLANK = 8

PHASES = 2 * torch.pi * torch.tensor([*WORDS.values()])[:, None] * torch.arange(HOP) / RATE
FILTERS = torch.cat([PHASES.sin(), PHASES.cos()])[:, None] / HOP


def powers(audio):
    """[1, tones, frames]."""
    sines, cosines = (F.conv1d(audio.reshape(1, 1, -1), FILTERS, stride=HOP) ** 2).split(4, 1)
    return sines + cosines


def heard(x):
    return (x > 0.03).float()


def one_hot(index, count):
    return (torch.arange(count).float() == index).float()


def either(condition, a, b):
    """coremltools cannot convert `torch.where` of scalars."""
    return condition.float() * a + (1 - condition.float()) * b


def whisper_step(ids, position, update, padding, keys, values, tones):
    """A segment for each tone. The keys count and hold the timestamps, and the values hold the language."""
    token = ids.float()
    is_time = (token >= FIRST_TIME).float()
    key = torch.cat([is_time, is_time * (token - FIRST_TIME)]).view(1, 2, 1, 1)
    value = torch.cat([(token == DE).float(), position.float()]).view(1, 2, 1, 1)
    keys, values = (
        ((old + new * update) * (padding > -1).float())[0, :, 0]
        for old, new in ((keys, key), (values, value))
    )
    frames, sounds = torch.arange(tones.shape[1]).float(), tones.sum(0)
    onset = (frames + 999 * (1 - sounds * (frames >= keys[1].max()).float())).min()
    offset = (frames + 999 * (1 - (1 - sounds) * ((frames > onset) & (frames < FRAMES)).float())).min()
    tone = ((tones * one_hot(onset, len(frames))).sum(1) * torch.arange(4).float()).sum()
    is_open = keys[0].sum() - 2 * (keys[0].sum() / 2).floor()
    time = either(is_open > 0, offset, onset)
    best = either(time < 999, FIRST_TIME + time, END)
    best = either(is_open * is_time > 0, tone + 4 * values[0].sum(), best)
    first = either(onset < 999, either(tone < 3, EN, DE), NO_SPEECH)
    best = either(token == START, first, best)
    is_in_order = (values[1].sum() == position.float() * (position.float() + 1) / 2).float()
    return (20 * is_in_order * one_hot(best, FIRST_TIME + FRAMES + 1)).view(1, 1, -1), key, value


def decoder_with_inputs(ids, position, keys, values, update, encoded, padding):
    return whisper_step(ids, position, update, padding, keys, values, encoded[0, :, 0])


class StatefulDecoder(torch.nn.Module):
    """Its caller fills the encoder's cache, and its own too unless it `writes` that."""

    def __init__(self, writes):
        super().__init__()
        self.writes = writes
        for name in ("self_attn_key_cache", "self_attn_value_cache"):
            self.register_buffer(name, torch.zeros(1, 2, 1, COLUMNS))
        self.register_buffer("encoder_attn_key_cache", torch.zeros(1, 4, 1, PADDED_FRAMES))
        self.register_buffer("encoder_attn_key_padding_mask", torch.zeros(1, PADDED_FRAMES))

    def forward(self, ids, position, update, padding):
        is_padding = (self.encoder_attn_key_padding_mask < -1).float()
        tones = (1 - self.encoder_attn_key_cache[0, :, 0]) * (1 - is_padding)
        caches = self.self_attn_key_cache, self.self_attn_value_cache
        logits, key, value = whisper_step(ids, position, update, padding, *caches, tones)
        if not self.writes:
            return logits, key, value
        self.self_attn_key_cache.add_(key * update)
        self.self_attn_value_cache.add_(value * update)
        return logits


def encode(mel, length):
    """The tones that start in each frame. What lies past the length is noise."""
    tones = heard(mel)
    starts = F.relu(tones - F.pad(tones, (1, 0))[..., :-1])
    return starts.masked_fill(torch.arange(FRAMES + 1) >= length, 1.0), length + 0


def preprocess(audio, length):
    """One frame for each hop and one more, as NeMo's has."""
    return powers(F.pad(audio[None], (0, HOP), "reflect")), torch.floor_divide(length, HOP) + 1


def predict(targets, _, h, c):
    """The last tone, and how many tokens there have been."""
    table = torch.cat([torch.eye(4), torch.eye(4), torch.zeros(1, 4)])
    h = F.embedding(targets, table) + 0 * h
    return torch.cat([h, c[..., :1]], 2).transpose(1, 2), h, c + 1


def join(frame, said):
    """The first word has a capital. A token stays on its frame, and a blank moves on by one."""
    last, is_first = said.flatten()[:4], (said.flatten()[4:] < 0.5).float()
    new = F.relu(frame.flatten() - last)
    is_blank = (new.sum(0, keepdim=True) < 0.5).float()
    return torch.cat([new * (1 - is_first), new * is_first, is_blank, 1 - is_blank, is_blank]).view(
        1, 1, 1, -1
    )


def decide(frame, said):
    logits = join(frame, said)
    return logits[..., : BLANK + 1].argmax(-1).int(), logits[..., BLANK + 1 :].argmax(-1).int()


def spell(values):
    """Scores of <pad>, | and the four words. Its threshold suits only samples of unit variance."""
    tones = (powers(values) > 0.2).float()
    sounds = tones.sum(1, keepdim=True)
    has_ended = F.relu(F.pad(sounds, (1, 0))[..., :-1] - sounds)
    return torch.cat([0.5 + 0 * sounds, has_ended, tones], 1).transpose(1, 2)


def nemo_scores(mel, _, flag):
    return torch.cat(
        [heard(mel[0].transpose(1, 2)) * flag[0], 0.5 + 0 * mel[0, :, :, :1].transpose(1, 2)], 1
    )[:, :, None]


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def save(path, function, inputs, outputs, flexible=None):
    """`inputs` are shapes by name. Lengths and ids are integers."""
    module = function if isinstance(function, torch.nn.Module) else Call(function)
    types = {x: np.int32 if x.endswith(("length", "ids", "targets")) else np.float32 for x in inputs}
    example = [torch.from_numpy(np.zeros(shape, types[name])) for name, shape in inputs.items()]
    states = [
        ct.StateType(ct.TensorType(shape=x.shape, dtype=np.float16), name)
        for name, x in module.named_buffers()
    ]
    model = ct.convert(
        torch.jit.trace(module.eval(), example, check_trace=False),
        inputs=[ct.TensorType(x, (flexible or {}).get(x, shape), types[x]) for x, shape in inputs.items()],
        outputs=[ct.TensorType(name) for name in outputs],
        states=states or None,
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    (MODELS / path).parent.mkdir(parents=True, exist_ok=True)
    model.save(str(MODELS / f"{path}.mlpackage"))


def write(path, content):
    (MODELS / path).write_text(json.dumps(content, ensure_ascii=False) + "\n", encoding="utf-8")


def make_whisper(audio):
    mel, encoded = "melspectrogram_features", "encoder_output_embeds"
    frames, cache, mask = (1, 4, 1, FRAMES), (1, 2, 1, COLUMNS), (1, COLUMNS)
    save("whisper/MelSpectrogram", lambda x: powers(x)[:, :, None], {"audio": (WINDOW,)}, [mel])
    save(
        "whisper/AudioEncoder",
        lambda x: (heard(x), 1 - heard(x)),
        {mel: frames},
        [encoded, "encoder_attn_key_cache"],
    )
    step, outputs = (
        {"input_ids": (1,), "cache_length": (1,)},
        ["logits", "key_cache_updates", "value_cache_updates"],
    )
    update, padding = {"kv_cache_update_mask": mask}, {"decoder_key_padding_mask": mask}
    inputs = step | {"key_cache": cache, "value_cache": cache} | update | {encoded: frames} | padding
    save("whisper/TextDecoder", decoder_with_inputs, inputs, outputs)
    save("whisper/TextDecoderReadsState", StatefulDecoder(False), step | update | padding, outputs)
    save("whisper/TextDecoderWritesState", StatefulDecoder(True), step | update | padding, ["logits"])
    pieces = [f"\u2581{word}" for word in (*WORDS, *GERMAN)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: i for i, x in enumerate(pieces)}, pieces[0])
    )
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    tokenizer.save(str(MODELS / "whisper/tokenizer.json"), pretty=False)
    write("whisper/generation_config.json", {"is_multilingual": True, "suppress_tokens": []})

    tones, keys, values = heard(powers(audio))[0], torch.zeros(cache), torch.zeros(cache)
    ids, columns = [START, EN, TRANSCRIBE], torch.arange(COLUMNS)[None]
    for at in range(COLUMNS):
        step = torch.tensor([ids[at]]), torch.tensor([at]), (columns == at).float(), (columns > at) * -1e4
        logits, keys[..., at : at + 1], values[..., at : at + 1] = whisper_step(*step, keys, values, tones)
        ids += [int(logits.argmax())] * (at >= 2)
    seconds = [(token - FIRST_TIME) * HOP / RATE for token in ids[3:]]
    return [[seconds[at], seconds[at + 2], tokenizer.decode([ids[at + 4]])] for at in range(0, 12, 3)]


def make_transducer(audio):
    signal, mel = (
        {"audio_signal": (1, WINDOW), "audio_length": (1,)},
        {"mel": (1, 4, FRAMES + 1), "mel_length": (1,)},
    )
    lengths, encoded = {"audio_signal": (1, ct.RangeDim(1, WINDOW))}, ["encoder", "encoder_length"]
    save("parakeet/Preprocessor", preprocess, signal, mel, lengths)
    save("parakeet/Encoder", encode, mel, encoded)
    save("parakeet/MelEncoder", lambda *x: encode(*preprocess(*x)), signal, encoded)
    state = {"targets": (1, 1), "target_length": (1,), "h_in": (1, 1, 4), "c_in": (1, 1, 4)}
    save("parakeet/Decoder", predict, state, ["decoder", "h_out", "c_out"])
    steps = {"encoder_step": (1, 4, 1), "decoder_step": (1, 5, 1)}
    save("parakeet/JointDecision", decide, steps, ["token_id", "duration"])
    save("parakeet/JointDecisionRNNT", lambda *x: decide(*x)[0], steps, ["token_id"])
    save("parakeet/RNNTJoint", join, {"encoder_outputs": (1, 1, 4), "decoder_outputs": (1, 1, 5)}, ["logits"])
    pieces = [f"\u2581{word}" for word in (*WORDS, *map(str.title, WORDS))]
    write("parakeet/parakeet_vocab.json", dict(enumerate([*pieces, "<blank>", "<duration>"])))

    frames, length = encode(*preprocess(audio[None], torch.tensor([len(spoken(SAMPLE))])))
    said, text = predict(torch.tensor([[BLANK]]), None, torch.zeros(1, 1, 4), torch.zeros(1, 1, 4)), ""
    for frame in frames[0].T[:length]:
        while (token := int(decide(frame, said[0])[0])) != BLANK:
            said, text = predict(torch.tensor([[token]]), None, *said[1:]), text + pieces[token]
    return text.replace("\u2581", " ").strip()


def make_ctc(audio):
    save("wav2vec2/ctc", spell, {"input_values": (1, WINDOW)}, ["logits"])
    pieces = ["<pad>", "|", *WORDS]
    write("wav2vec2/vocab.json", {piece: index for index, piece in enumerate(pieces)})
    write("wav2vec2/preprocessor_config.json", {"do_normalize": True, "sampling_rate": RATE})
    mel, inputs = "melspectrogram_features", {"audio": (1, WINDOW), "audio_length": (1,)}
    save("parakeet_ctc/MelSpectrogram", lambda x, _: powers(x).transpose(1, 2)[None], inputs, [mel])
    inputs = {mel: (1, 1, FRAMES, 4), "mel_length": (1,), "input_1": (1, 1, 1, 1)}
    save("parakeet_ctc/AudioEncoder", nemo_scores, inputs, ["ctc_head_raw_output"])
    write("parakeet_ctc/vocab.json", [f"\u2581{word}" for word in WORDS])

    best = spell(audio / torch.from_numpy(spoken(SAMPLE)).std())[0].argmax(1).unique_consecutive()
    return "".join(pieces[token] for token in best if token).replace("|", " ").strip()


def main():
    shutil.rmtree(MODELS, ignore_errors=True)
    audio = torch.from_numpy(spoken(SAMPLE))
    audio = F.pad(audio, (0, WINDOW - len(audio)))
    makers = {"whisper": make_whisper, "parakeet": make_transducer, "wav2vec2": make_ctc}
    write("expected.json", {name: make(audio) for name, make in makers.items()})


if __name__ == "__main__":
    main()
