"""How a session turns photos and recordings into a model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.options import FITS
from mil2onnx.spelling import choice_of

_MOST_SAMPLE_RATE = 768_000


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    fit: str | None = None  # None leaves it to the kind of model.
    sample_rate: int | None = None
    frames: bool = False
    hop: int | None = None  # None is a whole window.
    feed_back: Mapping[str, str] = field(default_factory=dict)  # An input's name by an output's.

    def __post_init__(self) -> None:
        if self.fit is not None:
            object.__setattr__(self, "fit", choice_of("fit", self.fit, FITS))
        for flag, value in (("--sample-rate", self.sample_rate), ("--hop", self.hop)):
            if value is not None and not (isinstance(value, Integral) and value > 0):
                raise Mil2OnnxError(f"{flag} is a whole number above 0, not {value!r}")
        if (self.sample_rate or 0) > _MOST_SAMPLE_RATE:
            raise Mil2OnnxError(f"--sample-rate is in Hz, and at most {_MOST_SAMPLE_RATE:,}")
        if not isinstance(self.feed_back, Mapping):
            raise Mil2OnnxError("feed_back is a dict that gives an input's name for an output's")
        if (self.hop or self.feed_back) and not self.frames:
            raise Mil2OnnxError(f"{'--hop' if self.hop else '--feed-back'} applies only with --frames")


DEFAULT_SETTINGS = InputSettings()
