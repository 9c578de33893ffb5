"""The one call that `verify` and `bench` make: the user's inputs, with the others made up."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from mil2onnx.errors import listing, printable, system_errors
from mil2onnx.interface import Interface
from mil2onnx.media.given import Given
from mil2onnx.media.steps import Steps
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Options
from mil2onnx.runtime import random_inputs


class FirstCall(NamedTuple):
    feeds: dict[str, Array]  # Every input of the model.
    is_made_up: bool  # In part or in whole.
    notes: list[str]


@dataclass(frozen=True)
class Case:
    given: Given = field(default_factory=lambda: Given({}))
    options: InputOptions = field(default_factory=InputOptions)
    seed: int = 0
    sample: Path | None = None  # The file of `calibrate` that stands in for the user's inputs.

    @classmethod
    def of(cls, inputs: Mapping[str, Any], inputs_file: Any, seed: int, keywords: Mapping[str, Any]) -> Self:
        options = InputOptions.from_keywords(keywords)
        return cls(Given.of(inputs, inputs_file, options.encoding), options, seed)

    def or_a_sample(self, interface: Interface, options: Options) -> Self:
        """With no inputs given, takes a file of `calibrate`, as made-up ones would lie outside its ranges."""
        if options.calibrate is None or self.given.named or self.given.table:
            return self
        from mil2onnx.evaluation.samples import SampleFiles, as_given

        with system_errors():
            files = SampleFiles.of(interface, options)
            path = (files.held_out or files.used)[0]
            given = as_given(interface, path, files.reading)
        return replace(self, given=given, options=files.reading, sample=path)

    def call(self, interface: Interface) -> FirstCall:
        with system_errors():
            steps = Steps(interface, self.given.with_pipes_read(interface), self.options)
            given = steps.first()
        made_up = [port.name for port in interface.inputs if port.default is None and port.name not in given]
        notes = [f"made up from seed {self.seed}: {listing(made_up)}"] if made_up else []
        if self.sample:
            notes.append(f"the inputs are from {printable(self.sample.name)}")
        if steps.has_several:
            notes.append(f"only the first {'row' if self.given.table else 'frame'} was run")
        return FirstCall(random_inputs.completed(interface, given, self.seed), bool(made_up), notes)
