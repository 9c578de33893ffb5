"""The ports that a model declares, which are known without converting or loading it."""

from dataclasses import replace
from pathlib import Path

from mil2onnx import cache
from mil2onnx.disk.snapshot import Snapshot, identity
from mil2onnx.errors import system_errors
from mil2onnx.interface import Interface
from mil2onnx.options import Options
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.sources.finding import is_onnx


def declared_interfaces(path: Path, uses_cache: bool) -> list[Interface]:
    """One for each function of a source, the default first, or the one of an ONNX file."""

    def describe(_: Path) -> cache.Findings:
        digests = {identity(path): Snapshot.of(path).digest}
        # Only the metadata of a converted model can be read back, and that has these two.
        described = [replace(each, target="", precision="").to_metadata() for each in _of_source(path)]
        return cache.Findings(digests, described)

    with system_errors():
        if is_onnx(path):
            return [OnnxFile.at(path).interface]
        if not uses_cache:
            return _of_source(path)
        described = cache.fetch((identity(path), "declared"), describe).findings.facts
    return list(filter(None, map(Interface.from_metadata, described)))


def _of_source(path: Path) -> list[Interface]:
    from mil2onnx.lowering.signature import declared_interface
    from mil2onnx.sources.opening import open_model

    with open_model(path, Options(), weights_may_lack=True) as opened:
        model = opened.model
        names = sorted(model.functions, key=lambda name: name != model.default_function)
        return [declared_interface(model, name) for name in names]
