"""All that a user gives for a run: inputs by name, and perhaps a file with more of them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.media.input_file import InputFile, is_pipe

if TYPE_CHECKING:
    from mil2onnx.media.table_files import Table


_STANDARD_INPUT = "-"


@dataclass(frozen=True)
class Given:
    named: Mapping[str, Any]  # With a table, what is the same for every row.
    table: "Table | None" = None  # It has a row for each prediction.
    file: InputFile | None = None
    _piped: dict[str, InputFile] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, named: Mapping[str, Any], file: Any = None, encoding: str | None = None) -> Self:
        """Reads the file, which is a path or a binary stream. `named` takes the place of its inputs."""
        if file is None:
            return cls(named)
        from mil2onnx.media import array_files
        from mil2onnx.media.table_files import Table

        content = array_files.read(file := InputFile.at(_stream_or_path(file)), encoding)
        if isinstance(content, Table):
            return cls(named, content, file)
        return cls(array_files.by_name(file, content) | {**named}, None, file)

    def with_pipes_read(self, interface: Interface) -> Self:
        """Keeps what each pipe holds, as several runs may need it. A string input's text names no pipe."""
        texts = {port.name for port in interface.inputs if port.dtype == "object"}
        sources = {
            name: _stream_or_path(value)
            for name, value in self.named.items()
            if not (name in texts and isinstance(value, str))
        }
        streams = [id(source) for source in sources.values() if hasattr(source, "read")]
        if len(set(streams)) < len(streams):
            raise Mil2OnnxError("only one input can come from the pipe")
        for name, source in sources.items():
            if name not in self._piped and is_pipe(source):
                self._piped[name] = InputFile.at(source)
        return replace(self, named={**self.named, **self._piped})


def _stream_or_path(value: Any) -> Any:
    return sys.stdin.buffer if isinstance(value, str) and value == _STANDARD_INPUT else value
