"""The models in several sources, or in one that holds several, each with a name of its own."""

import itertools
import os
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from mil2onnx.disk.names import as_disks_compare
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.readers.folder import without_controls
from mil2onnx.sources import archive, search
from mil2onnx.sources.finding import is_onnx, local_path, model_name, model_path, no_model_error

_MOST_FOLDERS_IN_A_NAME = 3


@dataclass(frozen=True)
class Member:
    label: str  # Its source as the user wrote it, then its path within that.
    path: Path  # The model, or its archive.
    packed_as: Path | None = None  # Its path among the unpacked files, from the folder that holds them.
    problem: str | None = None  # Why it cannot be reached.

    @property
    def place(self) -> Path:
        """Its absolute path, as if its archive were a folder."""
        path = Path(os.path.abspath(self.path))  # noqa: PTH100 (it folds "..", and follows no link)
        return path.parent / self.packed_as if self.packed_as else path


def members_of(sources: Sequence[str]) -> list[Member]:
    """The models in the sources, each once. A source that cannot be read is a member with a problem."""
    members: dict[Path, Member] = {}
    for source in sources:
        for member in _members_or_problem(source):
            members.setdefault(member.place, member)
    return list(members.values())


def _members_or_problem(label: str, path: Path | None = None) -> list[Member]:
    try:
        with system_errors():
            return _members(label, path or local_path(label))
    except Mil2OnnxError as error:
        return [Member(label, path or Path(label), problem=str(error))]


def _members(label: str, path: Path) -> list[Member]:
    if is_onnx(path) or (path.is_dir() and search.bundle_kind(path)):
        return [Member(label, path)]
    if path.is_dir():
        members = [
            member
            for model in search.models_in(path) or search.converted_in(path)
            for member in _members_or_problem(_within(label, model.relative_to(path).parts), model)
        ]
    elif archive.is_archive(path):
        models = search.models_in_archive(path)
        members = [Member(_within(label, model.parts[1:]), path, model) for model in models]
    else:
        members = [Member(label, model_path(path))]
    if not members:
        raise no_model_error(path)
    return members


def _within(label: str, parts: Sequence[str]) -> str:
    return "/".join([label.rstrip("/" + os.sep), *parts])


def unpacked_in_turn(members: Sequence[Member]) -> Generator[Member, None, None]:
    """Each member at a path that can be read. An archive is unpacked once, and only during its turn."""
    for path, group in itertools.groupby(members, lambda member: member.path):
        with ExitStack() as files:
            ready = list(group)
            try:
                if ready[0].packed_as:
                    with system_errors():
                        scratch = files.enter_context(archive.unpacked(path)).parent
                    ready = [replace(member, path=scratch / str(member.packed_as)) for member in ready]
            except Mil2OnnxError as error:
                ready = [replace(member, problem=str(error)) for member in ready]
            yield from ready


def output_names(members: Sequence[Member]) -> list[str]:
    """The models' own names. Where those collide, folders and then suffixes tell them apart."""
    names = [model_name(member.place) for member in members]
    for indices in _collisions(names):
        folders = _differing_folders([members[index].place for index in indices])
        for index, parts in zip(indices, folders):
            names[index] = "-".join([*parts, names[index]])
    for index in itertools.chain.from_iterable(_collisions(names)):
        if suffix := members[index].place.suffix:
            names[index] += f"-{suffix[1:]}"
    taken: set[str] = set()
    for index, name in enumerate(map(without_controls, names)):
        numbered = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        names[index] = next(each for each in numbered if as_disks_compare(each) not in taken)
        taken.add(as_disks_compare(names[index]))
    return names


def _collisions(names: Sequence[str]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[as_disks_compare(name)].append(index)
    return [indices for indices in groups.values() if len(indices) > 1]


def _differing_folders(places: Sequence[Path]) -> list[list[str]]:
    """For each place, the nearest of its folders that the others do not all have."""
    folders = [place.parent.relative_to(place.anchor).parts for place in places]
    shared = set.intersection(*map(set, folders))
    return [[part for part in parts if part not in shared][-_MOST_FOLDERS_IN_A_NAME:] for parts in folders]
