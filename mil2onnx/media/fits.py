"""How a photo gets a model's size, unless the user chooses: as its maker did, or as suits its kind."""

from dataclasses import dataclass

from mil2onnx.interface import Interface
from mil2onnx.mil import metadata
from mil2onnx.options import FITS

_APPLE_TRAINERS = ("turicreate", "createml")  # As in the key "com.github.apple.turicreate.version".
_LEAST_CROP_FRACTION = 0.25


@dataclass(frozen=True)
class Fit:
    name: str
    crop_fraction: float | None = None  # How much of each side the maker kept, after scaling the photo.
    resample: str = "bilinear"


def fit_for(interface: Interface, chosen: str | None) -> Fit:
    stated = interface.user_metadata
    if chosen or stated.get(metadata.FIT) not in FITS:
        return Fit(chosen or _usual_fit(interface))
    fraction = metadata.literal(stated, metadata.CROP_FRACTION, float) or 1
    resample = stated.get(metadata.RESAMPLE, "")
    return Fit(
        stated[metadata.FIT],
        fraction if _LEAST_CROP_FRACTION <= fraction <= 1 else 1,
        resample if resample in metadata.FILTERS else Fit.resample,
    )


def _usual_fit(interface: Interface) -> str:
    stated, roles = interface.user_metadata, {port.role for port in interface.outputs}
    if "coordinates" in roles or stated.get("task") in metadata.BOX_TASKS:
        # Most detectors have learnt the proportions of things, and take a stretched cat for a cow.
        is_from_apple = any(trainer in key.lower() for key in stated for trainer in _APPLE_TRAINERS)
        return "stretch" if is_from_apple or stated.get("head") == metadata.DETR_HEAD else "letterbox"
    is_classifier = roles & {"label", "probabilities"} or stated.get("task") == "classify"
    return "crop" if is_classifier else "stretch"
