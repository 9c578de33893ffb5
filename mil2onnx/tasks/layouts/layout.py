"""What every layout of parts has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

from mil2onnx.options import PathLike
from mil2onnx.tasks.parts import Part, PartsFolder


class Layout(ABC):
    """A folder whose parts have been recognised as those of one model. A task's layouts share a subclass."""

    name: ClassVar[str]  # As `inspect` and messages give it.
    task: ClassVar[str]  # The command that runs it.
    configuration: ClassVar[tuple[str, ...]] = ()  # The files that it reads, if the folder has them.

    def __init__(self, folder: PartsFolder, parts: Mapping[str, Part]) -> None:
        self.folder, self.parts = folder, parts

    @classmethod
    @abstractmethod
    def find_parts(cls, folder: PartsFolder) -> Mapping[str, Part] | None:
        """The parts that it runs, by their roles, or None if the folder has another layout."""

    @classmethod
    def recognise(cls, folder: PartsFolder) -> Self | None:
        parts = cls.find_parts(folder)
        return cls(folder, parts) if parts else None

    @property
    def padded_part(self) -> Part | None:
        """The one part that `length` is for: it works on a whole window, and is told how much is sound."""
        return None

    def companions(self, tokenizer: PathLike | None) -> dict[str, bytes]:
        """The files that `convert` writes beside the parts, by name. A layout with a tokenizer adds its."""
        return {name: self.folder.read(name) for name in self.configuration if self.folder.has_file(name)}

    def own_files(self) -> dict[str, bytes]:
        """The files that go with a model that is converted alone, unasked and with no download."""
        return {}
