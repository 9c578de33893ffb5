"""Writes Core ML's protobuf schema, and its licence, from coremltools: python -m scripts.apple_schema"""

from importlib.metadata import distribution
from pathlib import Path

from coremltools.proto import Model_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorSet

FOLDER = Path(__file__).parents[1] / "mil2onnx/readers/apple"


def descriptor_set() -> FileDescriptorSet:
    """Model.proto and all that it imports, each file after its own imports."""
    files = {}

    def add(file) -> None:
        if file.name not in files:
            for dependency in file.dependencies:
                add(dependency)
            files[file.name] = file

    add(Model_pb2.DESCRIPTOR)
    result = FileDescriptorSet()
    for file in files.values():
        result.file.add().MergeFromString(file.serialized_pb)
    return result


def licence() -> str:
    package = distribution("coremltools")
    source = f"schema.binpb is generated from coremltools {package.version}, which has this licence."
    return f"{source}\n\n{package.read_text('licenses/LICENSE.txt')}"


if __name__ == "__main__":
    (FOLDER / "schema.binpb").write_bytes(descriptor_set().SerializeToString(deterministic=True))
    (FOLDER / "LICENSE.txt").write_text(licence(), encoding="utf-8")
