"""All that `run_text` does with an encoder: it reads texts, reports on each, and saves the results."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import tee
from pathlib import Path
from typing import Any

from mil2onnx.disk.reservations import Reservations
from mil2onnx.disk.staging import replacing, require_outside
from mil2onnx.errors import Mil2OnnxError, OptionError
from mil2onnx.options import PathLike, Progress
from mil2onnx.tasks.text import lines, saving
from mil2onnx.tasks.text.encoder import TextEncoder
from mil2onnx.tasks.text.saving import Report


class TextJob:
    """A request. Whatever can be found wrong with it is refused before the model is loaded."""

    def __init__(
        self, text: str | Sequence[str] | None, file: Any, encoding: str | None, output: PathLike | None
    ) -> None:
        if (text is None) == (file is None):
            raise OptionError("give either `text` or `text_file`")
        self._output = None if output is None else Path(output)
        self._texts: Iterable[str]
        if text is None:
            self._texts, self._total = lines.read_lines(file, encoding), lines.count_lines(file, encoding)
        else:
            self._texts = texts = [text] if isinstance(text, str) else list(text)
            self._total = len(texts)
        if self._output:
            saving.require_format(self._output)
            reservations = Reservations()
            reservations.note([Path(file)] if isinstance(file, str | os.PathLike) else [], "an input")
            reservations.take([self._output], "an output")

    def run(self, encoder: TextEncoder, on_report: Callable[[Report], None], progress: Progress) -> Report:
        session = encoder.session
        summary: Report = {"kind": encoder.kind, "texts": 0, "cut": 0}
        reports = self._reports(encoder, summary, on_report, progress)
        if self._output:
            saving.require_format(self._output, encoder.kind)
            require_outside(encoder.paths, self._output)
            with replacing(self._output) as scratch:
                saving.write_reports(scratch, encoder.kind, reports)
        else:
            deque(reports, maxlen=0)
        return summary | {
            "provider": session.provider,
            "precision": session.interface.precision,
            "placement": session.placement,
            "synthetic_weights": session.interface.synthetic_weights,
            "saved": [self._output] if self._output else [],
        }

    def _reports(
        self, encoder: TextEncoder, summary: Report, on_report: Callable[[Report], None], progress: Progress
    ) -> Iterator[Report]:
        texts, same_texts = tee(self._texts)
        progress("Running texts", 0, self._total or 0)
        for line, (result, text) in enumerate(zip(encoder.run_many(texts), same_texts), 1):
            found = getattr(result, encoder.kind)
            report = {"line": line, "text": text, encoder.kind: found, "is_cut": result.is_cut}
            summary.update(texts=line, cut=summary["cut"] + result.is_cut)
            on_report(report)
            progress("Running texts", line, self._total or line + 1)
            yield report
        if not summary["texts"]:
            raise Mil2OnnxError("there is no text to run: the file or the list is empty")
