"""What `verify`, `bench` and `inspect --ep` share: a model as it would run on one provider."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mil2onnx.conversion import source_interface, write_conversion
from mil2onnx.errors import system_errors
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import Options
from mil2onnx.readers.opening import open_model
from mil2onnx.runtime import feeds, onnx_file, random_inputs


@dataclass(frozen=True)
class Trial:
    model: Path
    options: Options | None  # None for an ONNX file.
    interface: Interface
    feeds: dict[str, Array]

    @contextmanager
    def onnx(self, plain: bool = False) -> Iterator[Path]:
        """The model as an ONNX file. A source's goes in a folder of its own, which lasts for the block."""
        if self.options is None:
            yield self.model
            return
        options = self.options
        if plain:
            options = replace(options, target="portable", precision="fp32", int8_activations=False)
        with (
            system_errors(),
            tempfile.TemporaryDirectory(prefix="mil2onnx-", ignore_cleanup_errors=True) as folder,
        ):
            with open_model(self.model, options) as opened:
                report = write_conversion(opened, Path(folder, "model.onnx"), options, plain=plain)
            yield report.path


def plan(
    model: Path, ep: str, options: Mapping[str, Any], inputs: Mapping[str, Any] | None, seed: int
) -> Trial:
    """Inputs that are not given are made up."""
    if onnx_file.is_onnx(model):
        onnx_file.require_no_options(model, options)
        chosen, interface = None, onnx_file.interface_of(onnx_file.read_onnx(model))
        interface = onnx_file.narrowed(interface, options.get("shapes") or {})
    else:
        chosen = Options.for_provider(ep, options)
        interface = source_interface(model, chosen)
    with system_errors():
        arrays = feeds.fit_all(
            interface, random_inputs.fill(interface, feeds.fit_given(interface, inputs or {}), seed)
        )
    if chosen and ep == "coreml":  # As a session does.
        chosen = replace(chosen, shapes={name: array.shape for name, array in arrays.items()})
    return Trial(model, chosen, interface, arrays)
