"""Saves a run's outputs in the format that the file's name asks for."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mil2onnx.disk.staging import file_names, staged
from mil2onnx.display import json_ready
from mil2onnx.errors import Mil2OnnxError, listing, printable, system_errors
from mil2onnx.interface import Interface, Port
from mil2onnx.media import (
    array_files,
    dictionaries,
    pictures,
    predictions,
    recording_files,
    recording_inputs,
    result_tables,
    video_files,
)
from mil2onnx.media.clips import Clip
from mil2onnx.media.context import Context, Outputs, context_of
from mil2onnx.media.input_file import InputFile
from mil2onnx.mil.types import Array

Writer = Callable[[Path], None]

_PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
VIDEO_SUFFIX = ".mp4"
SUFFIXES = (".npz", ".npy", ".json", ".csv", *_PICTURE_FORMATS, VIDEO_SUFFIX, ".wav")
_JPEG_QUALITY = 90


def require_format(path: Path, interface: Interface, clip: Clip | None = None) -> None:
    """Refuses a format that cannot hold the outputs, so far as that shows before the model runs."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Mil2OnnxError(f"cannot tell the format of {path}: end its name in one of {listing(SUFFIXES)}")
    if suffix == ".npy" and len(interface.outputs) != 1:
        raise Mil2OnnxError(
            f"a .npy holds one array, and there are {listing(p.name for p in interface.outputs)}: use .npz"
        )
    if suffix in _PICTURE_FORMATS and clip and clip.is_video:
        raise Mil2OnnxError(f"{clip.file} is a video, so its pictures are saved as one: use {VIDEO_SUFFIX}")
    has_pictures = predictions.is_detector(interface) or _picture_ports(interface)
    if suffix in (*_PICTURE_FORMATS, VIDEO_SUFFIX) and not has_pictures:
        raise Mil2OnnxError(
            "no output of this model is an image, a mask, a map or a detector's boxes: use .npz"
        )
    if suffix == ".wav" and not _sound_ports(interface.outputs):
        raise Mil2OnnxError("no output of this model has the shape of a sound: use .npz")


def save_outputs(
    path: Path,
    interface: Interface,
    outputs: Mapping[str, Array],
    approve: Callable[[Path, Path], None] | None = None,
) -> list[Path]:
    """Writes the outputs' files. `approve` gets each one's place and finished copy first, and may raise."""
    writers = planned_files(path, interface, outputs)
    with system_errors(), staged(*writers) as staging:
        for file, write in writers.items():
            write(staging.folder / file.name)
            if approve:
                approve(file, staging.folder / file.name)
        staging.publish([file.name for file in writers])
    return list(writers)


def planned_files(path: Path, interface: Interface, outputs: Mapping[str, Array]) -> dict[Path, Writer]:
    """A writer for each file to save. Several pictures or sounds get a file each, named after `path`."""
    suffix, clip = path.suffix.lower(), _clip_of(context_of(outputs))
    require_format(path, interface, clip)
    if suffix == VIDEO_SUFFIX:
        if clip is None:
            raise Mil2OnnxError(f"{path} would be a video, and these outputs are not those of one: use .png")
        return {path: lambda file: write_video(file, interface, _frames_of(clip, outputs))}
    if suffix in _PICTURE_FORMATS:
        makers = _picture_makers(interface, outputs)
        writers: dict[str, Writer] = {
            name: functools.partial(_write_picture, make) for name, make in makers.items()
        }
    elif suffix == ".wav":
        writers = _sound_writers(interface, outputs)
    else:
        write = {".json": _write_json, ".csv": result_tables.write_csv}.get(suffix, _write_arrays)
        return {path: lambda file: write(file, interface, outputs)}
    if len(writers) == 1:
        return {path: next(iter(writers.values()))}
    names = file_names(path.stem, list(writers), path.suffix)
    return {path.with_name(file): writers[name] for file, name in names.items()}


def _write_arrays(path: Path, interface: Interface, outputs: Mapping[str, Array]) -> None:
    if ragged := [name for name, array in outputs.items() if np.asarray(array).dtype == object]:
        raise Mil2OnnxError(f"the shape of {listing(ragged)} varies, so it is not one array: use .json")
    if path.suffix.lower() == ".npz":
        array_files.write_npz(path, outputs)
    else:
        with path.open("wb") as file:
            np.save(file, outputs[interface.outputs[0].name], allow_pickle=False)


def _write_json(path: Path, interface: Interface, outputs: Mapping[str, Array]) -> None:
    content: dict[str, Any] = dict(outputs)
    for port in interface.outputs:
        if port.keys and port.name in outputs:
            content[port.name] = dictionaries.from_vectors(port, outputs[port.name])
    if predictions.is_detector(interface) and all(port.name in outputs for port in interface.outputs):
        count = predictions.sample_count(interface, outputs)
        found = [
            dataclasses.asdict(each) | ({"sample": sample} if count > 1 else {})
            for sample in range(count)
            for each in predictions.detections(interface, outputs, sample) or ()
        ]
        content.setdefault(array_files.DETECTIONS_KEY, found)
    path.write_text(json.dumps(json_ready(content)), encoding="utf-8")


def has_own_pictures(interface: Interface) -> bool:
    """Whether pictures are what the model is for, as opposed to a way of looking at its arrays."""
    return predictions.is_detector(interface) or any(port.color for port in interface.outputs)


def _picture_ports(interface: Interface) -> list[Port]:
    return [port for port in interface.outputs if port.color] or list(
        filter(pictures.is_map, interface.outputs)
    )


def _picture_makers(
    interface: Interface, outputs: Mapping[str, Array]
) -> dict[str, Callable[[], Image.Image]]:
    context = context_of(outputs)
    makers: dict[str, Callable[[], Image.Image]] = {}
    if predictions.is_detector(interface):
        for sample in range(predictions.sample_count(interface, outputs)):
            found = predictions.detections(interface, outputs, sample) or []
            makers[str(sample)] = functools.partial(pictures.with_boxes, context.photo(sample), found)
    else:
        for port in _picture_ports(interface):
            array = outputs[port.name]
            is_batch = len(array) > 1 and (array.ndim > 3 or len(array) == len(context.photos))
            for sample, part in enumerate(array if is_batch else [array]):
                name = f"{sample}_{port.name}" if is_batch else port.name
                makers[name] = functools.partial(pictures.of_output, part, port, context.photo(sample))
    return makers


def _write_picture(make: Callable[[], Image.Image], path: Path) -> None:
    image = make()
    if _PICTURE_FORMATS[path.suffix.lower()] == "PNG":
        image.save(path, "PNG")
    else:
        image.convert("L" if image.mode == "L" else "RGB").save(path, "JPEG", quality=_JPEG_QUALITY)


def write_video(path: Path, interface: Interface, frames: Iterable[Outputs]) -> None:
    """Writes each frame's boxes, or its first picture. A page is shown for a second."""

    def timed() -> Iterator[tuple[float, Image.Image]]:
        for index, outputs in enumerate(frames):
            seconds = outputs.context.photos[0].seconds
            draw, *_ = _picture_makers(interface, outputs).values()
            yield (index if seconds is None else seconds), draw()

    video_files.write_mp4(path, timed())


def _clip_of(context: Context) -> Clip | None:
    source = context.photos[0].source if context.is_of_clip else None
    return Clip.of(source) if isinstance(source, InputFile) else None


def _frames_of(clip: Clip, outputs: Mapping[str, Array]) -> Iterator[Outputs]:
    """Each frame's part of a whole clip's outputs, with its picture."""
    context = context_of(outputs)
    for index, (photo, (_, picture)) in enumerate(zip(context.photos, clip.pictures())):
        photos = (dataclasses.replace(photo, source=picture),)
        arrays = {name: array[index] for name, array in outputs.items()}
        yield Outputs(arrays, dataclasses.replace(context, photos=photos, steps=None))


def _sound_ports(ports: Sequence[Port]) -> list[Port]:
    return [
        port
        for port in ports
        if port.dtype.startswith("float") and not port.role and recording_inputs.layout_of(port)
    ]


def _sound_writers(interface: Interface, outputs: Mapping[str, Array]) -> dict[str, Writer]:
    context = context_of(outputs)
    if not context.sample_rate:
        raise Mil2OnnxError("a WAV file needs a sample rate, and the model holds none: give `sample_rate`")
    ports = _sound_ports(context.result_ports(interface))
    if not ports:
        raise Mil2OnnxError("only outputs that are fed back have the shape of a sound: use .npz")
    return {
        port.name: functools.partial(
            recording_files.write_wav, parts=_samples(port, outputs), rate=context.sample_rate
        )
        for port in ports
    }


def _samples(port: Port, outputs: Mapping[str, Array]) -> list[Array]:
    """The sound in parts. Frames lose what overlaps, and what answers the added silence."""
    windows = context_of(outputs).windows
    if windows is None:
        return [recording_inputs.to_samples(outputs[port.name], port)]
    frames = [recording_inputs.to_samples(frame, port) for frame in outputs[port.name]]
    if len(frames[0]) not in (windows.size, windows.hop) and windows.hop != windows.size:
        raise Mil2OnnxError(
            f"the frames of '{printable(port.name)}' overlap in a way that is not known: use .npz"
        )
    if len(frames[0]) == windows.size:
        frames = [frame[-windows.hop :] for frame in frames]
    in_last = windows.signal_length - (len(frames) - 1) * windows.hop
    return [*frames[:-1], frames[-1][: max(round(in_last * len(frames[0]) / windows.hop), 1)]]
