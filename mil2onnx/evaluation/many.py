"""Converts or inspects several models in turn. One that fails does not stop the rest."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from mil2onnx.disk.staging import require_outside
from mil2onnx.errors import Mil2OnnxError, OptionError, system_errors
from mil2onnx.options import FOLDER_TARGETS, Options, PathLike
from mil2onnx.sources.collection import Member, members_of, output_names, unpacked_in_turn

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What came of one of several models: a result, or else an error."""

    source: str  # As the user wrote it, then the model's path within that.
    result: T | None = None
    error: Mil2OnnxError | None = None


def members(sources: Sequence[PathLike] | PathLike, options: Options) -> list[Member]:
    if options.weights:  # Another model of the same shapes would take them without a complaint.
        raise OptionError("`weights` belongs to one model, so give only that one")
    several = [sources] if isinstance(sources, str | os.PathLike) else sources
    return members_of([os.fspath(source) for source in several])


def outputs_in(folder: Path, models: Sequence[Member], options: Options) -> dict[str, Path]:
    """Where each model is written, by its label."""
    if folder.is_file() or (folder.suffix.lower() == ".onnx" and not folder.is_dir()):
        raise OptionError(f"there are several models, so `output` must name a folder, and not {folder}")
    require_outside([each.path for each in models if not each.problem], folder)
    suffix = "" if options.target in FOLDER_TARGETS else ".onnx"
    return {each.label: folder / f"{name}{suffix}" for each, name in zip(models, output_names(models))}


def in_turn(models: Sequence[Member], job: Callable[[Member], T]) -> Iterator[Outcome[T]]:
    with closing(unpacked_in_turn(models)) as ready:
        for member in ready:
            yield _attempt(job, member)
            gc.collect()  # A graph has cycles, which would keep each model in memory beside the next.


def _attempt(job: Callable[[Member], T], member: Member) -> Outcome[T]:
    if member.problem:
        return Outcome(member.label, error=Mil2OnnxError(member.problem))
    try:
        with system_errors():
            return Outcome(member.label, job(member))
    except Exception as error:
        if os.environ.get("MIL2ONNX_DEBUG"):
            raise
        ours = error if isinstance(error, Mil2OnnxError) else Mil2OnnxError(f"a bug in mil2onnx, {error!r}")
    if member.packed_as:  # The user never sees where it was unpacked.
        ours.args = (str(ours).replace(str(member.path), member.label),)
    ours.__traceback__ = ours.__cause__ = ours.__context__ = None  # They would keep the model in memory.
    return Outcome(member.label, error=ours)
