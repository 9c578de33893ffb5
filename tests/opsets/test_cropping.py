import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.opsets.test_resize import MODES, grid, interpolated
from tests.programs import Input, normal, run_and_compare

IMAGES = normal(2, 3, 6, 7)


def test_crop():
    run_and_compare(
        "crop", IMAGES[..., 1:, 2:-3], x=Input(IMAGES), crop_height=[1, 0], crop_width=[2, 3], nodes=1
    )


@given(MODES, st.integers(1, 5), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([15, 17]))
def test_a_box_of_whole_pixels_is_cropped_and_resized(mode, count, centred, width_first, normalized, opset):
    expected = IMAGES[:, :, 1:5, 2:5]
    for axis, size in ((2, count), (3, 3)):
        expected = interpolated(expected, axis, grid(mode, expected.shape[axis], size))
    box = np.array([[2.5, 3], [3, 2]] if centred else [[1, 2], [4, 4]]) / ([5, 6] if normalized else 1) * 2
    box = box[:, :: -1 if width_first else 1].astype(np.float32).ravel()
    where = {"roi": Input(box.reshape(1, 1, 4, 1, 1), False)}
    if opset == 17:
        where = {"boxes": Input(np.stack([box, box])), "box_indices": Input([1, 0])}
    box_mode = f"{'CENTER_SIZE' if centred else 'CORNERS'}_{'WIDTH' if width_first else 'HEIGHT'}_FIRST"
    run_and_compare(
        "crop_resize",
        expected[::-1] if opset == 17 else expected[None],
        opset=f"ios{opset}",
        x=Input(IMAGES),
        target_height=count,
        target_width=3,
        spatial_scale=0.5,
        normalized_coordinates=normalized,
        sampling_mode=mode,
        **where,
        box_coordinate_mode=box_mode,
    )


def test_a_flipped_box_that_leaves_the_image():
    roi = np.array([1, 1, 7, 0, 5], np.float32).reshape(1, 1, 5, 1, 1)
    expected = np.pad(IMAGES[1], [(0, 0), (0, 0), (0, 1)], constant_values=9)[None, None, :, 1::-1, :4:-1]
    run_and_compare(
        "crop_resize",
        expected,
        opset="ios16",
        x=Input(IMAGES),
        roi=roi,
        target_height=2,
        target_width=3,
        sampling_mode="ALIGN_CORNERS",
        pad_value=9.0,
    )
