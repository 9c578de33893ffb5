"""Photos as they come from phones, scanners and drawing programs, and how they are fitted."""

import json
import struct
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session, limits
from tests.media import echo_session, mirror, with_metadata

RAMP = np.arange(16).reshape(4, 4) * 17


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What a model that takes 4 x 4 colour pixels gets for a photo."""
    session = Session(mirror(tmp_path_factory.mktemp("m"), "RGB", 4, 4), "cpu")
    return lambda photo: session.run({"x": photo})["y"][0].transpose(1, 2, 0)


def saved(pixels, path):
    Image.fromarray(pixels).save(path)
    return path


@pytest.mark.parametrize("is_tall", [False, True])
def test_each_fit(is_tall, tmp_path):
    def seen_by(fit, pixels):
        photo = Image.fromarray(np.uint8(pixels.T if is_tall else pixels))
        result = Session(mirror(tmp_path, "Grayscale", 4, 4), "cpu", fit=fit).run({"x": photo})["y"][0, 0]
        return result.T if is_tall else result

    border = np.full((1, 4), 114)
    np.testing.assert_array_equal(seen_by("letterbox", RAMP[:2]), np.vstack([border, RAMP[:2], border]))
    np.testing.assert_array_equal(seen_by("CROP", np.pad(RAMP, [(0, 0), (3, 3)])), RAMP)
    np.testing.assert_array_equal(seen_by("stretch", RAMP[:1]), RAMP[[0, 0, 0, 0]])
    np.testing.assert_array_equal(seen_by(None, RAMP[:1]), RAMP[[0, 0, 0, 0]])


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_a_transparent_ground_stays_visible(mode, ink, ground, seen, tmp_path):
    pixels = np.full((4, 4, 4), ink, np.uint8)
    pixels[..., 3] = np.eye(4) * 255
    Image.fromarray(pixels).convert(mode).save(tmp_path / "drawing.png")
    with pytest.warns(Mil2OnnxWarning, match="transparent parts are filled"):
        np.testing.assert_array_equal(
            seen(tmp_path / "drawing.png")[..., 0], np.where(np.eye(4), ink, ground)
        )


@pytest.mark.parametrize(
    "pixels",
    [
        np.float32(RAMP / 255),
        np.float32(RAMP),
        np.float32(RAMP - 99),
        np.int32(RAMP),
        np.int32(RAMP * 257),
        np.int32(RAMP << 20),
    ],
)
def test_floats_and_32_bits_are_scaled_with_a_warning(pixels, seen, tmp_path):
    with pytest.warns(Mil2OnnxWarning, match="is read as black"):
        np.testing.assert_array_equal(seen(saved(pixels, tmp_path / "scan.tif"))[..., 1], RAMP)


@pytest.mark.filterwarnings("error")
def test_16_bits_keep_their_range(seen, tmp_path):
    np.testing.assert_array_equal(seen(saved(np.uint16(RAMP * 257), tmp_path / "a.png"))[..., 0], RAMP)
    with pytest.warns(Mil2OnnxWarning, match="nearly black"):
        seen(saved(np.uint16(RAMP * 4), tmp_path / "a.png"))


@pytest.mark.parametrize("io_type", [None, "float32"])
def test_float_pixels_stay_floats(io_type, tmp_path):
    session = Session(mirror(tmp_path, "Grayscale16Half", 4, 4), "cpu", io_type=io_type)
    outputs = session.run({"x": saved(np.float32(RAMP / 255), tmp_path / "depth.tif")})
    np.testing.assert_allclose(outputs["y"][0, 0], RAMP / 255, atol=1e-3)
    session.save_outputs(outputs, tmp_path / "out.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), RAMP)


def test_heic_opens_upright_under_any_name(seen, tmp_path, monkeypatch):
    lying = np.zeros((64, 128, 3), np.uint8)
    lying[:, :64] = 200, 30, 30
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise, which puts its left at the top.
    pillow_heif.from_pillow(Image.fromarray(lying)).save(tmp_path / "IMG_1", exif=exif.tobytes())
    np.testing.assert_allclose(seen(tmp_path / "IMG_1")[[0, 3], 3], [(200, 30, 30), (0, 0, 0)], atol=8)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(Mil2OnnxError, match="pip install pillow-heif"):
        seen(tmp_path / "IMG_1")


def test_our_limit_on_pixels_replaces_pillow_s(seen, tmp_path, monkeypatch):
    path = saved(np.full((30, 40), 99, np.uint8), tmp_path / "large.jpg")
    assert limits.PHOTO_PIXELS > 16320 * 12240
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert (seen(path) == 99).all()
    assert Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setattr(limits, "PHOTO_PIXELS", 100)
    with pytest.raises(Mil2OnnxError, match="megapixels, which is the limit"):
        seen(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
def test_a_photo_that_is_cut_short_is_an_error(suffix, seen, tmp_path):
    pillow_heif.register_heif_opener()
    path = saved(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(Mil2OnnxError, match="cannot read the image"):
        seen(path)


def test_other_text_is_no_image(seen, tmp_path):
    (tmp_path / "page.html").write_text("<html>\n404 Not Found")
    with pytest.raises(Mil2OnnxError, match="is not an image"):
        seen(tmp_path / "page.html")


def test_a_file_of_inputs_cannot_name_other_files(tmp_path):
    session, photo = Session(mirror(tmp_path, "RGB"), "cpu"), str(saved(np.uint8(RAMP), tmp_path / "a.png"))
    for value in (photo, [photo]):
        (tmp_path / "a.json").write_text(json.dumps({"x": value}))
        for inputs in (tmp_path / "a.json", {"x": tmp_path / "a.json"}):
            with pytest.raises(Mil2OnnxError, match="must be numbers"):
                session.run(inputs)


def in_display_p3(color):
    """An sRGB colour's values in Display P3, which has the same curve."""
    light = ((np.divide(color, 255) + 0.055) / 1.055) ** 2.4
    light = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]) @ light
    return tuple(np.rint((1.055 * light ** (1 / 2.4) - 0.055) * 255).astype(int).tolist())


def profile_with_primaries(**primaries):
    """sRGB's profile with other primaries, each as XYZ under D50."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag.encode()) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(each * 65536) for each in xyz))
    return bytes(profile)


P3 = profile_with_primaries(
    rXYZ=(0.5151, 0.2412, -0.0011), gXYZ=(0.292, 0.6922, 0.0419), bXYZ=(0.1571, 0.0666, 0.7841)
)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.jpg", "RGB"), ("a.tif", "RGB")],
)
def test_a_colour_profile_is_applied(name, mode, seen, tmp_path):
    image = Image.new("RGB", (4, 4), in_display_p3((240, 60, 40)))
    image.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, icc_profile=P3, quality=100)
    np.testing.assert_allclose(seen(tmp_path / name)[0, 0], (240, 60, 40), atol=3)
    with Image.open(tmp_path / name) as opened:
        np.testing.assert_array_equal(seen(opened), seen(tmp_path / name))


def test_a_heic_may_name_its_colours_without_a_profile(seen, tmp_path):
    photo = pillow_heif.from_pillow(Image.new("RGB", (64, 64), in_display_p3((240, 60, 40))))
    photo.save(tmp_path / "a.heic", quality=95, color_primaries=12, transfer_characteristics=13)
    np.testing.assert_allclose(seen(tmp_path / "a.heic")[0, 0], (240, 60, 40), atol=4)


def test_a_profile_that_is_srgb_or_cannot_apply_changes_nothing(seen, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile_with_primaries())
    np.testing.assert_array_equal(seen(tmp_path / "a.png"), pixels)
    Image.fromarray(pixels[..., 0]).save(tmp_path / "a.png", icc_profile=P3)
    np.testing.assert_array_equal(seen(tmp_path / "a.png")[..., 0], pixels[..., 0])
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=P3[:99])
    with pytest.warns(Mil2OnnxWarning, match="colour profile is damaged"):
        np.testing.assert_array_equal(seen(tmp_path / "a.png"), pixels)


@pytest.mark.parametrize(
    ("bits", "photometric", "row"),
    [(8, 0, b"\0\0\xff\xff"), (16, 0, b"\0" * 4 + b"\xff" * 4), (12, 1, b"\xff" * 3 + b"\0" * 3)],
)
def test_white_is_white_in_a_tiff(bits, photometric, row, seen, tmp_path):
    tags = {256: 4, 257: 4, 258: bits, 259: 1, 262: photometric, 273: 110, 278: 4, 279: 4 * len(row)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(b"II*\0" + struct.pack("<IH", 8, 8) + entries + bytes(4) + row * 4)
    np.testing.assert_array_equal(seen(tmp_path / "a.tif")[0, :, 0], [255, 255, 0, 0])


@pytest.mark.parametrize(
    ("entries", "fit"),
    [
        ({}, "stretch"),
        ({"task": "classify"}, "crop"),
        ({"task": "detect"}, "letterbox"),
        ({"task": "detect", "head": "RTDETRDecoder"}, "stretch"),
        ({"task": "detect", "com.github.apple.turicreate.version": "6.4"}, "stretch"),
        ({"task": "classify", "fit": "letterbox"}, "letterbox"),
        ({"fit": "snugly", "crop_fraction": "0"}, "stretch"),
    ],
)
def test_the_metadata_chooses_the_fit(entries, fit, tmp_path):
    session = Session(with_metadata(mirror(tmp_path, "RGB"), **entries), "cpu")
    assert session.run({"x": Image.new("RGB", (9, 9))}).photos[0].framing.fit == fit


def test_a_photo_for_an_array_is_refused_unread(tmp_path, monkeypatch):
    session, path = echo_session(tmp_path, "1, 3, 4, 4"), saved(np.uint8(RAMP), tmp_path / "a.png")
    monkeypatch.setattr(Image, "open", None)
    with pytest.raises(Mil2OnnxError, match="not an image but an array"):
        session.run({"x": path})
