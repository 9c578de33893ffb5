import numpy as np
import pytest
import torch
from torch.nn.functional import affine_grid, grid_sample

from tests.programs import Input, normal, run_and_compare

IMAGES, SIGNED = normal(2, 3, 4, 5), "normalized_minus_one_to_one"
NUMPY_MODES = {"constant": "constant", "border": "edge", "reflection": "reflect", "symmetric": "symmetric"}


@pytest.mark.parametrize("sampling", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", NUMPY_MODES)
@pytest.mark.parametrize(
    ("coordinates", "align"),
    [("unnormalized", True), ("normalized_zero_to_one", False), (SIGNED, True), (SIGNED, False)],
)
def test_resample_reads_a_padded_image(sampling, padding, coordinates, align):
    pixels, sizes, margin = normal(2, 6, 3, 2) * 5, np.array([5, 4]), 30
    fill = {"constant_values": 2.5} if padding == "constant" else {}
    wide = np.pad(IMAGES, [(0, 0), (0, 0), (margin, margin), (margin, margin)], NUMPY_MODES[padding], **fill)
    grid = (pixels + margin) / (sizes + 2 * margin - 1) * 2 - 1
    expected = grid_sample(
        torch.tensor(wide).double(), torch.tensor(grid), sampling, align_corners=True
    ).float()
    fraction = pixels / (sizes - 1) if align else (pixels + 0.5) / sizes
    given = {"unnormalized": pixels, SIGNED: fraction * 2 - 1}.get(coordinates, fraction).astype(np.float32)
    run_and_compare(
        "resample",
        expected.numpy(),
        x=Input(IMAGES),
        coordinates=Input(given),
        sampling_mode=sampling,
        padding_mode=padding,
        padding_value=2.5,
        coordinates_mode=coordinates,
        align_corners=align,
        tolerance=1e-4,
    )


def test_nearest_rounds_halves_away_from_zero():
    places = np.array([[-0.5, 0], [0.5, 0], [2.5, 0]], np.float32).reshape(1, 1, 3, 2)
    run_and_compare(
        "resample",
        [[[[0.0, 2.0, 4.0]]]],
        x=Input([[[[1.0, 2.0, 3.0, 4.0]]]]),
        coordinates=Input(places),
        sampling_mode="nearest",
        padding_mode="constant",
        padding_value=0.0,
        coordinates_mode="unnormalized",
        align_corners=False,
    )


@pytest.mark.parametrize(("matrices", "align"), [(1, True), (2, True), (2, False)])
def test_affine(matrices, align):
    matrix = normal(matrices, 6)
    grid = affine_grid(torch.tensor(matrix).reshape(-1, 2, 3).expand(2, 2, 3), (2, 3, 3, 6), align)
    run_and_compare(
        "affine",
        grid_sample(torch.tensor(IMAGES), grid, align_corners=align).numpy(),
        x=Input(IMAGES),
        transform_matrix=Input(matrix),
        output_height=3,
        output_width=6,
        sampling_mode="bilinear",
        padding_mode="constant",
        padding_value=0.0,
        coordinates_mode=SIGNED,
        align_corners=align,
    )
