"""Runs each file of a folder or a pattern, in batches where the model insists on those."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import Interface
from mil2onnx.media.many_files import Item, batch_size
from mil2onnx.session.result import Result
from mil2onnx.stopping import stop_if_asked

Run = Callable[[Mapping[str, Any]], Result]  # Runs the model with these files among its inputs.


def results_by_file(run: Run, interface: Interface, items: list[Item]) -> Iterator[Result | Mil2OnnxError]:
    """What comes of each item. The files of a batch that fails are tried again alone."""
    size = batch_size(interface, items)
    for start in range(0, len(items), size):
        group, together = items[start : start + size], None
        if len(group) > 1:
            with suppress(Mil2OnnxError):
                together = _run_together(run, group, size)
        for index, item in enumerate(group):
            try:
                result = together[index] if together else _run_together(run, [item], size)[0]
            except Mil2OnnxError as error:
                yield error
            else:
                result.file = item.path
                yield result


def _run_together(run: Run, items: list[Item], size: int) -> list[Result]:
    stop_if_asked()
    if problems := [item.problem for item in items if item.problem]:
        raise Mil2OnnxError(problems[0])
    if size == 1:
        return [run(items[0].files)]
    batch = items + items[-1:] * (size - len(items))  # The last file fills what is left.
    result = run({name: [item.files[name] for item in batch] for name in items[0].files})
    if others := [name for name, array in result.items() if array.shape[:1] != (len(result.photos),)]:
        raise Mil2OnnxError(f"output {listing(others)} does not have a row for each photo of the batch")
    return [
        result.with_arrays(
            {name: x[row : row + 1] for name, x in result.items()}, replace(result.context, photos=(photo,))
        )
        for row, photo in enumerate(result.photos[: len(items)])
    ]
