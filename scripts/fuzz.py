"""Fuzzes one reader, starting from the example models. Only Mil2OnnxError may come out of it.

    pip install -e ".[test]" atheris
    python -m scripts.fuzz TARGET [SECONDS]

The targets are text, weights, coremldata, package, network, classic, createml, trees, espresso and archive.

A finding is saved in build/fuzz_findings. Fix it, and add a small test of its kind.
"""

import gzip
import io
import json
import lzma
import random
import re
import sys
import tarfile
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mil2onnx.readers", "mil2onnx.mil", "mil2onnx.inputs"]):
    import mil2onnx.readers.stripped  # noqa: F401
    from scripts.fuzz_targets import FINDINGS, MODELS, TARGETS, EspressoTarget

from scripts.network_mutation import change_fields, tested_networks
from scripts.tested_models import classic_models, compiled_networks, compiled_trees, create_ml_models
from tests.examples import coremldata


def archives() -> list[bytes]:
    text = b"program(1.3) { func main<ios18>(fp32 x) { fp32 y = relu(x = x); } -> (y); }"
    names = ["a.mlmodelc/model.mil", "\u00e9" * 60 + "/b.mil"]  # A tar needs a special header for the second.
    found = [gzip.compress(text), lzma.compress(text)]
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
            for name in names:
                archive.writestr(name, text)
        found.append(data.getvalue())
    for layout in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=layout) as archive:
            for name in names:
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))
        plain = data.getvalue().rstrip(b"\0") + bytes(1536)
        found += [plain, gzip.compress(plain), lzma.compress(plain)]
    return found


def mend_tar_checksums(data: bytes, longest: int, seed: int) -> bytes:
    """A changed header would seldom get past its checksum."""
    changed = bytearray(atheris.Mutate(data, longest))
    for start in range(0, len(changed) - 511, 512):
        if changed[start + 257 : start + 262] == b"ustar":
            changed[start + 148 : start + 156] = b" " * 8
            changed[start + 148 : start + 155] = b"%06o\0" % sum(changed[start : start + 512])
    return bytes(changed)


def change_fields_or_bytes(data: bytes, longest: int, seed: int) -> bytes:
    """A text classifier's parameters are one field, with a layout of their own."""
    return change_fields(data, longest, seed) if seed % 2 else atheris.Mutate(data, longest)


SEEDS = {
    "network": tested_networks,
    "classic": classic_models,
    "createml": create_ml_models,
    "trees": compiled_trees,
    "espresso": compiled_networks,
    "archive": archives,
}


def seeds(name: str) -> list[bytes]:
    if name in SEEDS:
        return SEEDS[name]()
    if name == "text":
        texts = [path.read_bytes() for path in MODELS.glob("*.mlmodelc/model.mil")]
        stripped = [re.sub(rb"<[^<>]*>", b"", re.sub(rb"<[^<>]*>", b"", text)) for text in texts]
        return texts + stripped
    if name == "weights":
        return [path.read_bytes() for path in MODELS.glob("*.mlmodelc/weights/weight.bin")]
    packages = [path.read_bytes() for path in MODELS.glob("*.mlpackage/Data/*/model.mlmodel")]
    if name == "package":
        return packages
    from coremltools.proto import Model_pb2

    models = [Model_pb2.Model.FromString(data) for data in packages]
    joint = Model_pb2.ModelDescription()
    array = joint.input.add(name="frames").type.multiArrayType
    array.shape.extend([1, 2, 24])
    array.enumeratedShapes.shapes.add().shape.extend([1, 2, 24])
    stages = [coremldata(610, model.pipeline.models[-1]) for model in models if model.pipeline.models]
    return [coremldata(502, each) for each in (joint, *(model.description for model in models))] + stages


def swap_words(data: bytes, longest: int, seed: int) -> bytes:
    """Flipped bytes seldom get past the parser, so half the time a word or number replaces another."""
    rng = random.Random(seed)
    words = list(re.finditer(rng.choice([rb"(?<![\w.])-?[0-9]+|\?", rb"[a-z]\w+", rb"(?<== )\w+"]), data))
    if not words or rng.random() < 0.5:
        return atheris.Mutate(data, longest)
    old, new = rng.choice(words), rng.choice([rng.choice(words)[0]] * 12 + [b"0", b"-1", b"?", b"2147483647"])
    return (data[: old.start()] + new + data[old.end() :])[:longest]


def change_keys(data: bytes, longest: int, seed: int) -> bytes:
    """Changes a key of a compiled network's layer or blob, and keeps its file valid JSON."""
    rng, files = random.Random(seed), data.split(EspressoTarget.MARK)
    index, records = rng.choice([0, 0, 1]), []
    try:
        contents = json.loads(files[index], object_hook=lambda record: records.append(record) or record)
    except (ValueError, IndexError, RecursionError):
        records.clear()
    if not any(records) or rng.random() < 0.25:
        return swap_words(data, longest, seed)
    record = rng.choice(records[:-1] or records)  # The last is the file's own object.
    key, value = rng.choice([item for each in records for item in each.items()])
    key = rng.choice([key, *record])
    odd = [None, "", "x,x", "x,y,x", 0.5, 1e39, 2**31 - 1, *range(-6, 8), rng.randrange(140)]
    record[key] = rng.choice([json.loads(json.dumps(value)), rng.choice(odd), rng.choice(odd)])
    if record[key] is None:
        del record[key]
    files[index] = json.dumps(contents).encode()
    return EspressoTarget.MARK.join(files)[:longest]


MUTATORS = {
    "createml": change_fields_or_bytes,
    "text": swap_words,
    "network": change_fields,
    "classic": change_fields,
    "espresso": change_keys,
    "archive": mend_tar_checksums,
}


def main(name: str, seconds: str = "600") -> None:
    FINDINGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        corpus, model = Path(folder, "corpus"), TARGETS[name].prepare(Path(folder))
        corpus.mkdir()
        for index, data in enumerate(seeds(name)):
            (corpus / str(index)).write_bytes(data)
        flags = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={FINDINGS}/{name}-"]
        mutator = {"custom_mutator": MUTATORS[name]} if name in MUTATORS else {}
        atheris.Setup([sys.argv[0], str(corpus), *flags], partial(TARGETS[name].attempt, model), **mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] and sys.argv[1] in TARGETS else sys.exit(__doc__)
