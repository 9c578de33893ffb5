"""`Result`: the outputs of a run, which know what they mean."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mil2onnx.arguments import checked
from mil2onnx.disk.staging import require_outside
from mil2onnx.interface import Interface
from mil2onnx.media import predictions
from mil2onnx.media.context import Context, Outputs, Photo
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike


class Result(Outputs):
    """A dict of a run's arrays by name, which also knows the model and the photo that they came from.

    `copy()` and `|` keep that knowledge. One that is made of bare arrays has its boxes in the model's frame.
    """

    def __init__(
        self,
        arrays: Mapping[str, Array],
        interface: Interface,
        context: Context | None = None,
        model_paths: Sequence[Path] = (),
    ) -> None:
        super().__init__(arrays, context or Context())
        self.interface, self._model_paths = interface, model_paths
        self.file: Path | None = None  # Which file of a folder or a pattern it is for.

    @property
    def photos(self) -> tuple[Photo, ...]:
        """For each sample's photo: its `source`, and the `framing` that says where it lay in the input."""
        return self.context.photos

    @checked
    def top_labels(self, count: int = 5, sample: int | None = None) -> list[predictions.Label] | None:
        """The most probable labels, best first, or None if the model is no classifier.

        For a batch, a table or a recording, `sample` chooses the item, the row or the frame.
        """
        return predictions.top_labels(self.interface, self, count, sample)

    @checked
    def detections(self, sample: int | None = None) -> list[predictions.Detection] | None:
        """The boxes that were found, or None if the model is no detector. `sample` chooses one of a batch."""
        return predictions.detections(self.interface, self, sample)

    @checked
    def save(self, path: PathLike) -> list[Path]:
        """Saves it in the format that the name ends in. Several pictures or sounds go to a file each."""
        from mil2onnx.media import saving

        require_outside(self._model_paths, Path(path))
        return saving.save_outputs(Path(path), self.interface, self)

    def copy(self) -> "Result":
        return self.with_arrays(self, self.context)

    def __or__(self, other: Any) -> Any:
        return self.with_arrays({**self, **other}, self.context)

    def with_arrays(self, arrays: Mapping[str, Array], context: Context) -> "Result":
        result = Result(arrays, self.interface, context, self._model_paths)
        result.file = self.file
        return result
