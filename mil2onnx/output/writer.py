"""Writes models and their weights into a folder, streaming the weights, and checks them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import xxhash

from mil2onnx import limits, targets
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.footprint import byte_size, stored_tensors
from mil2onnx.graph.nodes import Graph, Tensor
from mil2onnx.interface import Interface
from mil2onnx.onnx_format import outline, seal
from mil2onnx.options import Options, Progress
from mil2onnx.output.export import to_proto

_PAGE, _WINDOWS_PAGE = 4096, 65536
_CHUNK = 16 * limits.MIB


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's bytes, without a whole copy even if it is a transposed view."""
    assert tensor.load is not None
    array = np.atleast_1d(tensor.load())
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = max(1, _CHUNK * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), rows):
        yield np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8).data


def is_large(tensor: Tensor) -> bool:
    """Whether its data may lie outside the model."""
    return tensor.dtype != object and byte_size(tensor) > limits.INLINE_TENSOR


def store_inline(tensor: Tensor, proto: onnx.TensorProto) -> None:
    if tensor.dtype == object and tensor.load:
        proto.string_data.extend(text.encode() for text in tensor.load().ravel())
    else:
        proto.raw_data = b"".join(_chunks(tensor))


class _DataFile:
    def __init__(self, file: BinaryIO, total: int, progress: Progress, is_shared: bool) -> None:
        self._file, self._total, self._progress, self._done = file, total, progress, 0
        self._offsets: dict[bytes, int] | None = {} if is_shared else None
        self._digest = xxhash.xxh3_128()
        file.write(bytes(seal.SEAL_BYTES))

    def append(self, tensor: Tensor) -> int:
        """The offset of the tensor's data. In a shared file, equal data is there once."""
        size = byte_size(tensor)
        page = _WINDOWS_PAGE if size >= 2 * limits.MIB else _PAGE
        offset = -(-self._file.tell() // page) * page
        if self._offsets is not None:
            content = xxhash.xxh3_128()
            for chunk in _chunks(tensor):
                content.update(chunk)
            if content.digest() in self._offsets:
                self._done += size
                return self._offsets[content.digest()]
            self._offsets[content.digest()] = offset
        self._write(bytes(offset - self._file.tell()))
        for chunk in _chunks(tensor):
            self._done += self._write(chunk)
            self._progress("Writing weights", self._done, self._total)
        return offset

    def finish(self) -> str:
        """Seals the file, and returns the digest in the seal."""
        self._file.seek(0)
        self._file.write(seal.seal_for(self._digest.hexdigest()))
        return self._digest.hexdigest()

    def _write(self, data: bytes | memoryview) -> int:
        self._digest.update(data)
        return self._file.write(data)


def write_models(
    models: Mapping[str, tuple[Graph, Interface]],
    folder: Path,
    options: Options,
    progress: Progress,
    name_data: Callable[[str, int], str],
    is_shared: bool,
) -> str | None:
    """Write each model under its file name. Returns the name of the data file, if there is one.

    `name_data` gives that name, from the file's digest and size.
    """
    tensors = [tensor for graph, _ in models.values() for tensor in stored_tensors(graph)]
    offsets: dict[Tensor, int] = {}
    data_name = record = None
    large = list(filter(is_large, tensors))
    if _is_external(sum(map(byte_size, tensors)), options, is_shared) and large:
        with (folder / "data").open("wb") as file:
            data = _DataFile(file, sum(map(byte_size, large)), progress, is_shared)
            offsets = {tensor: data.append(tensor) for tensor in large}
            digest = data.finish()
        size = (folder / "data").stat().st_size
        data_name = name_data(digest, size)
        record = seal.DataRecord(data_name, size, digest)
        (folder / "data").rename(folder / data_name)

    def store(tensor: Tensor, proto: onnx.TensorProto) -> None:
        if tensor in offsets:
            proto.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (
                ("location", data_name),
                ("offset", offsets[tensor]),
                ("length", byte_size(tensor)),
            ):
                proto.external_data.add(key=key, value=str(value))
        else:
            store_inline(tensor, proto)

    for index, (name, (graph, interface)) in enumerate(models.items()):
        progress("Checking", index, len(models))
        model = to_proto(graph, interface, store)
        outline.record_nodes(model)
        if record:
            model.metadata_props.add(key=seal.METADATA_KEY, value=record.to_json())
        _save(model, folder / name, None if offsets else targets.find(options.target).content_hash_key)
        check(folder / name)
    return data_name


def _is_external(total: int, options: Options, is_shared: bool) -> bool:
    if options.external_data is False and total > limits.ONNX_FILE_WEIGHTS:
        raise Mil2OnnxError(
            f"{limits.size_text(total)} of weights exceed a file's 2 GB: drop `external_data=False`"
        )
    if options.external_data is not None:
        return options.external_data
    return is_shared or total > targets.find(options.target).inline_weight_bytes


def _save(model: onnx.ModelProto, path: Path, content_hash_key: str | None) -> None:
    data = model.SerializeToString(deterministic=True)
    with path.open("wb") as file:
        file.write(data)
        if content_hash_key:
            entry = onnx.StringStringEntryProto(
                key=content_hash_key, value=hashlib.sha256(data).hexdigest()[:48]
            )
            file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def check(model: Path | onnx.ModelProto) -> None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Mil2OnnxError(
            f"the result fails onnx.checker, so nothing was written: {str(error).strip()}"
        ) from error
