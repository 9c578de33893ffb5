"""Takes the fit of photos and the rate of recordings from the configuration files beside a model.

They join the model's user metadata, so that a converted file has them too.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import SAMPLE_RATE_KEY
from mil2onnx.mil import metadata
from mil2onnx.mil.model import Model
from mil2onnx.readers.folder import Folder

_ANY_PROGRAMS_FILE = "config.json"  # It may be nothing to do with the model, so it need not be JSON.
_PARTS = ("image_processor", "feature_extractor", "pretrained_cfg")  # Of a file that has more to say.
_RATE_KEY = re.compile("sampl(e|ing)[ _]?rate", re.IGNORECASE)
_SQUARE_PROCESSORS = ("deit", "beit")  # For these, one number is both sides, and not the shorter one.
_LEAST_UNCROPPED_SIDE = 384  # From this size on, a processor with only `crop_pct` stretches.

Settings = Mapping[str, Any]


def with_preprocessing(model: Model, files: list[Path]) -> Model:
    """The model with what the files say in its metadata. What it says itself comes first."""
    own, notices = model.description.user_metadata, []
    sources: list[Settings] = []
    for path in filter(Path.is_file, files):
        try:
            settings = Folder(path.parent).read_json(path.name)
        except (Mil2OnnxError, OSError) as error:
            notices += [] if path.name == _ANY_PROGRAMS_FILE else [f"a file is left unread: {error}"]
            continue
        if isinstance(settings, dict):
            sources += [settings, *(settings[key] for key in _PARTS if isinstance(settings.get(key), dict))]
    rate = next(filter(None, map(_rate, [own, *sources])), {})
    fit = {} if metadata.FIT in own else next(filter(None, map(_fit, sources)), {})
    description = replace(model.description, user_metadata=fit | own | rate)
    return replace(model, description=description, notices=model.notices + notices)


def _rate(settings: Settings) -> dict[str, str]:
    for key, value in settings.items():
        number = _RATE_KEY.fullmatch(key) and re.fullmatch(r"([0-9]{1,6})(\.0*)? ?(Hz)?", str(value))
        if number and 0 < int(number[1]) <= limits.SAMPLE_RATE:
            return {SAMPLE_RATE_KEY: number[1]}
    return {}


def _fit(settings: Settings) -> dict[str, str]:
    if not (found := _timm_fit(settings) or _processor_fit(settings)):
        return {}
    name, fraction = found
    stated = {metadata.FIT: name, metadata.CROP_FRACTION: str(round(float(min(fraction, 1)), 6))}
    for number, resample in enumerate(metadata.FILTERS):
        if settings.get("resample") == number or settings.get("interpolation") == resample:
            stated[metadata.RESAMPLE] = resample
    return stated


def _timm_fit(settings: Settings) -> tuple[str, float] | None:
    mode, fraction = settings.get("crop_mode"), _number(settings.get("crop_pct"))
    if mode not in ("center", "squash") or not fraction:
        return None
    return "crop" if mode == "center" else "stretch", fraction


def _processor_fit(settings: Settings) -> tuple[str, float] | None:
    """The fit of one of transformers' image processors. None if it keeps the whole photo's shape."""
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    size, crops = settings.get("size"), settings.get("do_center_crop")
    side = _shorter_side(size)
    if not (kind or settings.get("do_resize")) or settings.get("do_resize") is False or not side:
        return None
    is_by_edge = isinstance(size, dict) and "shortest_edge" in size
    if fraction := _number(settings.get("crop_pct")):
        return ("crop", fraction) if crops or side < _LEAST_UNCROPPED_SIDE else ("stretch", 1)
    if crops:
        is_by_edge |= bool(_number(size)) and not str(kind).lower().startswith(_SQUARE_PROCESSORS)
        return "crop" if is_by_edge else "stretch", (_shorter_side(settings.get("crop_size")) or side) / side
    keeps_shape = is_by_edge or any(settings.get(key) for key in ("max_size", "keep_aspect_ratio", "do_pad"))
    return None if keeps_shape else ("stretch", 1)


def _shorter_side(size: Any) -> float:
    """The shorter side of a size that is a number, a list or a dict, and 0 for anything else."""
    if isinstance(size, dict):
        size = [size[key] for key in ("shortest_edge", "height", "width") if key in size]
    return min(map(_number, size if isinstance(size, list) else [size]), default=0)


def _number(value: Any) -> float:
    return value if type(value) in (int, float) and 0 < value < limits.DIMENSION else 0
