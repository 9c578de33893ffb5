"""A session's model once more, converted for any number of samples, to run the rows of a table together."""

from contextlib import suppress
from dataclasses import replace

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.options import SessionOptions
from mil2onnx.runnable import Runnable
from mil2onnx.session.supervisor import Supervisor


class _Quiet(Supervisor):
    def _warn_once(self, messages: list[str]) -> None:
        """Gives no notices. The user has had the model's, and did not ask for the batch."""


def with_batch(
    model: Runnable, running: Supervisor, function: str, options: SessionOptions
) -> Supervisor | None:
    """What runs the function on a batch, on the same provider, or None if nothing can."""
    if any(port.flexible.batched for port in running.interfaces[function].inputs):
        return running
    if running.provider.needs_fixed_shapes or not (batched := model.with_batch(function)):
        return None
    with suppress(Mil2OnnxError):
        supervisor = _Quiet(batched, running.provider.name, replace(options, allow_fallback=False))
        if batched.digests().items() <= model.digests().items():  # The source may have changed since.
            return supervisor
    return None
