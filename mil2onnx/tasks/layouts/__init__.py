"""The layouts of parts that we know. Each is a file here, and a line in `LAYOUTS`."""

from typing import TypeVar

from mil2onnx.errors import Mil2OnnxError, listing, printable, warn
from mil2onnx.tasks.layouts.anemll import Anemll
from mil2onnx.tasks.layouts.ctc import Ctc
from mil2onnx.tasks.layouts.layout import Layout
from mil2onnx.tasks.layouts.stateful_decoder import StatefulDecoder
from mil2onnx.tasks.layouts.transducer import Transducer
from mil2onnx.tasks.layouts.whisperkit import WhisperKit
from mil2onnx.tasks.parts import PartsFolder

L = TypeVar("L", bound=Layout)

# The first that recognises a folder has it.
LAYOUTS: tuple[type[Layout], ...] = (
    WhisperKit,
    Transducer,
    Ctc,
    Anemll,
    StatefulDecoder,
)


def find_layout(folder: PartsFolder) -> Layout | None:
    return next(filter(None, (layout.recognise(folder) for layout in LAYOUTS)), None)


def require_layout(folder: PartsFolder, kind: type[L]) -> L:
    """The folder's layout, which must be one for the task that `kind` stands for."""
    layout = find_layout(folder)
    problems = [f"{printable(name)} cannot be read: {reason}" for name, reason in folder.unread.items()]
    if isinstance(layout, kind):
        for problem in problems:
            warn(problem)
        return layout
    if layout:
        raise Mil2OnnxError(f"this model's layout is {layout.name}, for {layout.task} and not {kind.task}")
    lines = [f"no layout that we know fits the parts in {folder.path}:"]
    for part in folder.parts:
        lines.append(f"  {printable(part.name)}: {listing(part.inputs)} -> {listing(part.outputs)}")
    lines += [f"  {problem}" for problem in problems]
    known = listing(each.name for each in LAYOUTS if issubclass(each, kind))
    raise Mil2OnnxError("\n".join([*lines, f"the layouts for {kind.task} are {known}"]))
