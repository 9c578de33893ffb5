"""Saves a run's arrays in the format that the file's name asks for."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, system_errors
from mil2onnx.interface import Port
from mil2onnx.mil.types import Array
from mil2onnx.output.staging import file_names, replacing, staged
from mil2onnx.runtime import files, images


def _check_format(path: Path, ports: Sequence[Port]) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".npy", ".json", ".png"):
        raise Mil2OnnxError(f"cannot tell the format of {path}: end its name in .npz, .npy, .json or .png")
    if suffix == ".npy" and len(ports) != 1:
        raise Mil2OnnxError(
            f"a .npy holds one array, and there are {listing(p.name for p in ports)}: use .npz"
        )
    if suffix == ".png" and not any(port.color for port in ports):
        raise Mil2OnnxError("no output of this model is an image: use .npz")


def save_outputs(path: Path, ports: Sequence[Port], outputs: Mapping[str, Array]) -> list[Path]:
    _check_format(path, ports)
    suffix = path.suffix.lower()
    if suffix == ".png":
        return _save_images(path, {port.name: port for port in ports if port.color}, outputs)
    with system_errors(), replacing(path) as scratch:
        if suffix == ".npz":
            files.write_npz(scratch, outputs)
        elif suffix == ".json":
            scratch.write_text(json.dumps(files.json_ready(outputs)), encoding="utf-8")
        else:
            with scratch.open("wb") as file:
                np.save(file, outputs[ports[0].name], allow_pickle=False)
    return [path]


def save_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    with system_errors(), replacing(path) as scratch:
        files.write_npz(scratch, arrays)


def _save_images(path: Path, ports: Mapping[str, Port], outputs: Mapping[str, Array]) -> list[Path]:
    names = (
        {path.name: next(iter(ports))} if len(ports) == 1 else file_names(path.stem, list(ports), path.suffix)
    )
    paths = [path.with_name(name) for name in names]
    with system_errors(), staged(*paths) as staging:
        for file, name in names.items():
            images.to_image(outputs[name], ports[name]).save(staging.folder / file, "PNG")
        staging.publish(list(names))
    return paths
