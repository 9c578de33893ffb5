"""What a converted model says about itself in `metadata_props`, so that running it needs no source."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.positions import StateWrite
from mil2onnx.mil.shapes import FlexibleShape, shape_text

FORMAT_VERSION = 1
STATE_SUFFIX = "_out"
HEARD_FRAMES = "heard_frames"  # The name of an output's size, where `length` has cut it to the sound.
ABOUT_KEYS = ("author", "license", "version", "description")
SAMPLE_RATE_KEY = "sample_rate"  # In the user metadata.
SYNTHETIC_WARNING = (
    "the weights are synthetic: the outputs mean nothing, and serve only to inspect and benchmark"
)
_USER_PREFIX = "coreml."


@dataclass(frozen=True, kw_only=True)
class Port:
    """An input, output or state."""

    name: str
    dtype: str  # NumPy's name for it; "object" for strings.
    shape: tuple[int | str, ...]  # A string names a flexible dim.
    flexible: FlexibleShape = field(default_factory=FlexibleShape)
    color: str | None = None  # "RGB", "BGR" or "GRAY" for an image.
    float_pixels: bool = False  # An input image whose pixels are any floats, and not 0 to 255.
    default: float | None = None  # What fills an optional input.
    role: str | None = None  # "label", "probabilities", "confidence" or "coordinates".
    description: str = ""
    safe_integer: int = 1  # Made-up integers go up to this.
    made_up_shape: tuple[int, ...] | None = None  # Where the default shape is too short to run.
    table_rows: int | None = None  # Of the table in which an input is looked up, as token ids are.
    keys: tuple[str | int, ...] = ()  # A dictionary is a vector, with an element for each of these.
    absent_is_nan: bool = False  # The element of a key that a dictionary lacks is NaN, and not 0.
    categories: tuple[str | int, ...] = ()  # The values that the model knows for a categorical input.
    step: tuple[int, ...] = ()  # For a sequence: the shape of one step. The first axis has them end to end.

    def objection(self, shape: tuple[int, ...]) -> str | None:
        """Why the port does not take this shape, if it does not."""
        if len(shape) != len(self.shape) or any(
            isinstance(s, int) and s != n for s, n in zip(self.shape, shape)
        ):
            return f"the model takes {printable(shape_text(self.shape))}"
        if self.step and shape[0] % self.step[0]:
            return f"the model takes whole steps of {shape_text(self.step)}"
        return self.flexible.objection(shape)

    def for_one_step(self) -> "Port":
        """The port as if it took a single step, where it takes any number of them."""
        if not self.step or isinstance(self.shape[0], int):
            return self
        return replace(self, shape=self.step, flexible=FlexibleShape(), step=())

    def to_json(self) -> dict[str, Any]:
        """Its fields, without the rare ones that it does not use."""
        rare = "made_up_shape", "step", "table_rows"
        return {name: value for name, value in asdict(self).items() if value or name not in rare}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Port":
        flexible = data["flexible"]
        shapes = FlexibleShape(
            None if flexible["default"] is None else tuple(map(int, flexible["default"])),
            tuple((int(low), None if high is None else int(high)) for low, high in flexible["ranges"]),
            tuple(tuple(map(int, shape)) for shape in flexible["enumerated"]),
            bool(flexible.get("batched")),
        )
        shape = tuple(size if isinstance(size, str) else int(size) for size in data["shape"])
        if not shapes.has_rank(len(shape)):
            raise ValueError("ranks differ")
        default = None if data["default"] is None else float(data["default"])
        dtype = np.dtype(data["dtype"]).name
        keys = _names(data.get("keys", ()))
        made_up = tuple(map(int, data.get("made_up_shape") or ()))
        if keys and shape[-1:] != (len(keys),):
            raise ValueError("the keys do not match the shape")
        step = tuple(map(int, data.get("step", ())))
        if step and (len(step) != len(shape) or min(step) < 1):
            raise ValueError("the step does not match the shape")
        return cls(
            name=str(data["name"]),
            dtype=dtype,
            shape=shape,
            flexible=shapes,
            color=data["color"],
            float_pixels=bool(data.get("float_pixels", data["color"] == "GRAY" and dtype == "float16")),
            default=default,
            role=data["role"],
            description=data["description"],
            safe_integer=min(max(int(data["safe_integer"]), 0), 100),
            made_up_shape=made_up if len(made_up) == len(shape) > 0 else None,
            table_rows=None if data.get("table_rows") is None else int(data["table_rows"]),
            keys=keys,
            absent_is_nan=bool(data.get("absent_is_nan")),
            categories=_names(data.get("categories", ())),
            step=step,
        )


def _names(values: Iterable[Any]) -> tuple[str | int, ...]:
    return tuple(value if isinstance(value, str) else int(value) for value in values)


@dataclass(frozen=True)
class CacheLayer:
    """The keys or values of one layer, which a file takes and updates in place of their whole state."""

    state: str
    index: int  # Among the arrays of `shape` that the state consists of.
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.state}/{self.index}"


@dataclass(frozen=True, kw_only=True)
class Interface:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[Port, ...] = ()
    required_sizes: Mapping[str, int] = field(default_factory=dict)  # Flexible dims that the weights fix.
    state_writes: tuple[StateWrite, ...] = ()
    cache_layers: tuple[CacheLayer, ...] = ()  # Only in a file that was made for a session to run.
    labels: tuple[str | int, ...] = ()
    function: str = "main"
    functions: tuple[str, ...] = ()  # All of the source's, the default first, if it has several.
    target: str | None = None  # None for a model that we did not make.
    precision: str | None = None
    synthetic_weights: bool = False
    rounded_weights: bool = False  # Quantised weights are stored dense in fp16, and are not exact in fp32.
    about: Mapping[str, str] = field(default_factory=dict)
    user_metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_flexible(self) -> bool:
        return any(isinstance(size, str) for port in self.inputs for size in port.shape)

    @property
    def sample_rate(self) -> int | None:
        """The rate of the recordings that the model takes, if its metadata has one."""
        text = self.user_metadata.get(SAMPLE_RATE_KEY, "")
        rate = int(text) if re.fullmatch("[0-9]{1,9}", text) else 0
        return rate if 0 < rate <= limits.SAMPLE_RATE else None

    @property
    def has_ranges(self) -> bool:
        """Whether an input takes any size within bounds, and not only those of a list."""
        return any(str in map(type, port.shape) and not port.flexible.enumerated for port in self.inputs)

    @property
    def outgrows_pinning(self) -> bool:
        """Whether it is known before the first call that no few sets of input shapes will do."""
        return bool(self.states) and self.has_ranges

    @property
    def whole_states(self) -> list[Port]:
        """The states that the file does not take layer by layer."""
        layered = {layer.state for layer in self.cache_layers}
        return [port for port in self.states if port.name not in layered]

    @property
    def state_ports(self) -> list[Port]:
        """The inputs through which the file takes its state. Each has an output with `STATE_SUFFIX`."""
        dtypes = {port.name: port.dtype for port in self.states}
        layers = [
            Port(name=each.name, dtype=dtypes[each.state], shape=each.shape) for each in self.cache_layers
        ]
        return self.whole_states + layers

    def to_metadata(self) -> dict[str, str]:
        ports = {
            kind: list(map(Port.to_json, getattr(self, kind))) for kind in ("inputs", "outputs", "states")
        }
        ports |= {kind: list(map(asdict, getattr(self, kind))) for kind in ("state_writes", "cache_layers")}
        metadata = {
            "mil2onnx.format": str(FORMAT_VERSION),
            "mil2onnx.interface": json.dumps(
                {**ports, "required_sizes": self.required_sizes}, separators=(",", ":")
            ),
            "mil2onnx.function": self.function,
            "mil2onnx.functions": json.dumps(self.functions) if self.functions else None,
            "mil2onnx.target": self.target,
            "mil2onnx.precision": self.precision,
            "mil2onnx.labels": json.dumps(self.labels, ensure_ascii=False) if self.labels else None,
            "mil2onnx.synthetic_weights": "true" if self.synthetic_weights else None,
            "mil2onnx.rounded_weights": "true" if self.rounded_weights else None,
            **self.about,
            **{_USER_PREFIX + key: value for key, value in sorted(self.user_metadata.items())},
        }
        return {key: value for key, value in metadata.items() if value is not None}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Interface | None":
        """Reads the interface from a file's metadata, or returns None for a model that we did not make."""
        if "mil2onnx.format" not in metadata:
            return None
        try:
            if int(metadata["mil2onnx.format"]) > FORMAT_VERSION:
                raise Mil2OnnxError("this model was made by a newer mil2onnx: upgrade, or convert it again")
            data = json.loads(metadata["mil2onnx.interface"])
            inputs, outputs, states = (
                tuple(map(Port.from_json, data[k])) for k in ("inputs", "outputs", "states")
            )
            return cls(
                inputs=inputs,
                outputs=outputs,
                states=states,
                required_sizes={name: int(size) for name, size in data["required_sizes"].items()},
                state_writes=tuple(map(StateWrite.from_json, data.get("state_writes", ()))),
                cache_layers=tuple(
                    CacheLayer(str(each["state"]), int(each["index"]), tuple(map(int, each["shape"])))
                    for each in data.get("cache_layers", ())
                ),
                labels=tuple(json.loads(metadata.get("mil2onnx.labels", "[]"))),
                function=metadata["mil2onnx.function"],
                functions=tuple(map(str, json.loads(metadata.get("mil2onnx.functions", "[]")))),
                target=metadata["mil2onnx.target"],
                precision=metadata["mil2onnx.precision"],
                synthetic_weights="mil2onnx.synthetic_weights" in metadata,
                rounded_weights="mil2onnx.rounded_weights" in metadata,
                about={key: metadata[key] for key in ABOUT_KEYS if key in metadata},
                user_metadata={
                    k.removeprefix(_USER_PREFIX): v for k, v in metadata.items() if k.startswith(_USER_PREFIX)
                },
            )
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Mil2OnnxError(
                f"the model's mil2onnx metadata is damaged ({error!r}): convert it again"
            ) from None
