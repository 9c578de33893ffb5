"""Ties a model to its data file, so that it never runs on the weights of another conversion.

The data file starts with a seal, which holds the digest of the rest, and the model records that digest.
Comparing the two reads a few bytes, yet tells apart files that differ in a single weight.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.onnx_format.messages import ModelProto

METADATA_KEY = "mil2onnx.weights"
_MARK = b"mil2onnx weights"
_DIGEST_LENGTH = 32
SEAL_BYTES = len(_MARK) + _DIGEST_LENGTH


@dataclass(frozen=True)
class DataRecord:
    """What a model's data file must be."""

    file: str
    size: int
    digest: str

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def seal_for(digest: str) -> bytes:
    return _MARK + digest.encode("ascii")


def sealed_digest(data_path: Path) -> str | None:
    """The digest in a data file's seal, or None if another tool, or an early release, wrote the file."""
    with data_path.open("rb") as file:
        head = file.read(SEAL_BYTES)
    return head.removeprefix(_MARK).decode("ascii", "replace") if head.startswith(_MARK) else None


def data_files(model: ModelProto) -> dict[str, bool]:
    """The names of a model's data files, and for each whether a weight lies at its very start."""
    files: dict[str, bool] = {}
    for tensor in model.graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if name := place.get("location"):
            files[name] = files.get(name, False) or place.get("offset", "0") == "0"
    return files


def require_own_weights(model: ModelProto, path: Path) -> None:
    """Refuses the model at `path` if a data file of it is missing, truncated or another conversion's."""
    record = _recorded({entry.key: entry.value for entry in model.metadata_props})
    for name, is_read_from_start in data_files(model).items():
        data_path, keeps = path.parent / name, f"{path} keeps its weights in {printable(name)}"
        if not os.path.isfile(data_path):  # noqa: PTH113 (Path.is_file raises on long names)
            raise Mil2OnnxError(f"{keeps}, which is missing from its folder")
        digest = sealed_digest(data_path)
        if is_read_from_start:
            # The model expects no seal. If it has a record, a tool has saved its weights anew since then.
            is_foreign = digest is not None
        elif record and record.file == name:
            is_foreign = digest != record.digest
            if not is_foreign and (size := data_path.stat().st_size) < record.size:
                raise Mil2OnnxError(
                    f"{keeps}, which is truncated: it has {size:,} of {record.size:,} bytes; copy it again"
                )
        else:
            is_foreign = False
        if is_foreign:
            raise Mil2OnnxError(
                f"{keeps}, but the file of that name is damaged, or belongs to another conversion: "
                "put the model in a folder with its own data file, or convert it again"
            )


def _recorded(metadata: Mapping[str, str]) -> DataRecord | None:
    if METADATA_KEY not in metadata:
        return None
    try:
        fields = json.loads(metadata[METADATA_KEY])
        return DataRecord(str(fields["file"]), int(fields["size"]), str(fields["digest"]))
    except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise Mil2OnnxError(
            f"the model's mil2onnx metadata is damaged ({error!r}): convert it again"
        ) from None
