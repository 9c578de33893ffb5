import json

import numpy as np
import pytest
from PIL import Image

from mil2onnx import Mil2OnnxError, Session
from tests.examples import case, cli, edited, example
from tests.programs import main_function, write_program

PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 10


def mirror(folder, space, out_space=None):
    """A model that returns the image that it is given."""
    kind = f"tensor<fp32, [1, {1 if space == 'Grayscale' else 3}, 2, 3]>"
    source = write_program(folder, main_function(f"{kind} x", f"{kind} y = identity(x = x);", "y"))
    image = {"type": "Image", "width": "3", "height": "2"}
    schemas = {
        "inputSchema": [{"name": "x", "colorspace": space, **image}],
        "outputSchema": [{"name": "y", "colorspace": out_space or space, **image}],
    }
    (source / "metadata.json").write_text(json.dumps([schemas]))
    return source


@pytest.mark.parametrize("space", ["RGB", "BGR", "Grayscale"])
def test_colour_order(space, tmp_path):
    planes = PIXELS.transpose(2, 0, 1)
    expected = {"RGB": planes, "BGR": planes[::-1], "Grayscale": [np.rint(PIXELS @ [0.299, 0.587, 0.114])]}
    result = Session(mirror(tmp_path, space), "cpu").run({"x": Image.fromarray(PIXELS)})["y"]
    np.testing.assert_array_equal(result[0], expected[space])


def test_a_photo_is_turned_upright_and_saved_as_png(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "in.png", exif=exif)
    cli("run", mirror(tmp_path, "BGR"), "-i", f"x={tmp_path / 'in.png'}", "-o", tmp_path / "out.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), PIXELS)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK"])
def test_any_photo_is_resized_and_labelled(mode, tmp_path):
    path = tmp_path / ("photo.jpg" if mode in ("RGB", "CMYK") else "photo.png")
    Image.new("RGB", (101, 47), (0, 204, 51)).convert(mode).save(path)
    lines = cli("run", example("classifier"), "-i", f"image={path}").stdout.partition("top labels:\n")[2]
    assert [line.split()[1] for line in lines.splitlines()] == ["green", "blue", "red"]


def test_a_classifier_gives_its_label_and_a_row_of_probabilities():
    inputs, expected = case("classifier")
    outputs = Session(example("classifier"), "cpu").run(inputs)
    assert outputs["classLabel"].tolist() == ["red"]
    np.testing.assert_allclose(outputs["classLabel_probs"], expected["classLabel_probs"], atol=1e-3)


def test_the_description_says_which_colours_a_package_takes(tmp_path):
    def as_bgr(specification):
        specification.description.input[0].type.imageType.colorSpace = 30

    session = Session(edited("classifier", tmp_path, as_bgr), "cpu")
    assert session.run({"image": Image.new("RGB", (9, 9), "red")})["classLabel"].tolist() == ["blue"]


def test_what_is_not_a_picture_is_refused(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8\xff and no more")
    with pytest.raises(Mil2OnnxError, match="cannot read the image"):
        Session(example("classifier"), "cpu").run({"image": tmp_path / "photo.jpg"})
    with pytest.raises(Mil2OnnxError, match="not an image but an array"):
        Session(example("embedder"), "cpu").run({"input_ids": Image.new("RGB", (8, 1))})
