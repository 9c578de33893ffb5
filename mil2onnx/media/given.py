"""All that a user gives for a run: inputs by name, and perhaps a file with more of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from mil2onnx.media.input_file import InputFile, is_pipe

if TYPE_CHECKING:
    from mil2onnx.media.table_files import Table


@dataclass(frozen=True)
class Given:
    named: Mapping[str, Any]  # With a table, what is the same for every row.
    table: "Table | None" = None  # It has a row for each prediction.
    file: InputFile | None = None

    @classmethod
    def of(cls, named: Mapping[str, Any], file: Any = None) -> Self:
        """Reads the file, which is a path or a binary stream. `named` takes the place of its inputs."""
        # A pipe can be read only once, and each of several runs needs what it held.
        named = {name: InputFile.at(x) if is_pipe(x) else x for name, x in named.items()}
        if file is None:
            return cls(named)
        from mil2onnx.media import array_files
        from mil2onnx.media.table_files import Table

        content = array_files.read(file := InputFile.at(file))
        if isinstance(content, Table):
            return cls(named, content, file)
        return cls(array_files.by_name(file, content) | {**named}, None, file)
