"""`.mlmodelc` folders and loose MIL text."""

import itertools
import zlib
from pathlib import Path

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.keys import within_key_limit
from mil2onnx.mil.model import Description, Model, ProgramStage, Stage
from mil2onnx.mil.program import Program
from mil2onnx.readers import compiled_trees, description, pasted
from mil2onnx.readers.coremldata import CompiledData, model_type, read_coremldata
from mil2onnx.readers.espresso import read_espresso
from mil2onnx.readers.folder import Folder, read_file
from mil2onnx.readers.network import NETWORK_TYPES
from mil2onnx.readers.one_op import tensor_description
from mil2onnx.readers.refusals import encrypted, refused_stage
from mil2onnx.readers.stages import stage_of
from mil2onnx.readers.text import parse_program
from mil2onnx.readers.weight_choice import WeightChoice

_SAMPLE = 1 << 16
_MAIN_FILES = {None: "model.mil", "mlProgram": "model.mil", "pipeline": "model0"}


def read_text(path: Path, folder: Folder, weights: WeightChoice, about: Description | None = None) -> Model:
    data = read_file(path, limits.TEXT_BYTES)
    if about is not None and _looks_encrypted(data):
        raise encrypted(str(folder.root))
    text, notes = pasted.clean(data, str(path)), []
    if text.repairs:
        notes.append(f"repaired or ignored {', '.join(text.repairs)}")
    if text.stripped:
        program, assumed = _recovered(text.text, path.name, folder, weights)
        note = "recovered the types that were stripped as HTML tags"
        notes.append(f"{note}, assuming {'; '.join(assumed)}" if assumed else note)
    else:
        program = parse_program(text.text, path.name)
    about = about or Description()
    notices = [f"{path.name} is not as the compiler wrote it: {'; '.join(notes)}"] if notes else []
    stage = ProgramStage(program, weights.for_program(program, folder), about)
    return Model([stage], about, notices=notices)


def _recovered(text: str, name: str, folder: Folder, weights: WeightChoice) -> tuple[Program, list[str]]:
    """Recovers stripped text's types: from the weight file's records, or failing that, the text alone."""
    from mil2onnx.readers.stripped import recover_program

    if not weights.synthetic:
        stored = weights.stored(folder)
        try:
            return recover_program(text, name, lambda file, offset: stored.file(file).record(offset))
        except Mil2OnnxError:
            if not weights.may_lack:
                raise
    return recover_program(text, name, None)


def _looks_encrypted(data: bytes) -> bool:
    """Whether data seems to be ciphertext, which does not compress as text does."""
    sample = data[-_SAMPLE:]
    return len(sample) >= 64 and b"program(" not in data and len(zlib.compress(sample)) > 0.7 * len(sample)


def read_compiled(folder: Folder, weights: WeightChoice, depth: int = 0) -> Model:
    if folder.has("model.mil"):
        return read_text(folder.locate("model.mil"), folder, weights, _description(folder))
    names = (f"model{index}" for index in itertools.count())
    if stages := list(itertools.takewhile(lambda name: folder.locate(name).is_dir(), names)):
        if depth >= limits.NESTING or any(folder.locate(name).is_symlink() for name in stages):
            raise Mil2OnnxError(
                f"{folder.root}: pipelines are linked, or nested past the limit of {limits.NESTING}"
            )
        notices: list[str] = []

        def stages_in(name: str) -> list[Stage]:
            part = read_compiled(folder.child(name), weights.for_stage(name), depth + 1)
            notices.extend(part.notices)
            return part.stages

        found = within_key_limit(stage for name in stages for stage in stages_in(name))
        return Model(found, _description(folder), is_pipeline=True, notices=notices)
    if folder.has("model.espresso.net"):
        return read_espresso(folder, _coremldata(folder), weights)
    if folder.locate("SC_Info").exists():  # Where Apple's key files go.
        raise encrypted(str(folder.root))
    kind = None
    if folder.has("coremldata.bin"):
        kind = model_type(folder.read("coremldata.bin", limits.PROTOBUF_BYTES))
    if kind in (None, "mlProgram", "pipeline", *NETWORK_TYPES):
        missing = _MAIN_FILES.get(kind, "model.espresso.net")
        raise Mil2OnnxError(f"{folder.path / missing} is missing: the model is incomplete")
    compiled = _coremldata(folder)
    return Model([_other_stage(folder, compiled)], compiled.description)


def _other_stage(folder: Folder, compiled: CompiledData) -> Stage:
    """A stage that is no program or network. The compiler keeps most specifications, but not a tree's."""
    if compiled.specification is None and compiled.kind in compiled_trees.TYPES:
        return stage_of(
            compiled_trees.tree_specification(folder, compiled), "coremldata.bin", str(folder.root)
        )
    if compiled.specification is None:
        about = tensor_description(compiled.description_message)
        return refused_stage(str(folder.root), compiled.kind, about)
    if compiled.specification.WhichOneof("Type") != compiled.kind:
        raise Mil2OnnxError(f"{folder.path / 'coremldata.bin'} is damaged: it lacks its {compiled.kind}")
    return stage_of(compiled.specification, "coremldata.bin", str(folder.root))


def _coremldata(folder: Folder) -> CompiledData:
    return read_coremldata(
        folder.read("coremldata.bin", limits.PROTOBUF_BYTES), str(folder.path / "coremldata.bin")
    )


def _description(folder: Folder) -> Description:
    if not folder.has("metadata.json"):
        return _coremldata(folder).description if folder.has("coremldata.bin") else Description()
    about = description.from_json(folder.read_json("metadata.json"), str(folder.path / "metadata.json"))
    has_optional = any(f.optional for signature in about.signatures.values() for f in signature.inputs)
    if has_optional and folder.has("coremldata.bin"):
        return description.with_defaults(about, _coremldata(folder).description)
    return about
