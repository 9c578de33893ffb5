"""The base of the classes that hold a model until they are closed."""

from abc import ABC, abstractmethod
from typing import Self


class Closable(ABC):
    @abstractmethod
    def close(self) -> None:
        """Frees the model's memory and files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
