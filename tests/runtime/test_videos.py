"""Videos, animations and the pages of a TIFF, which run a picture at a time."""

import json
import struct
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session
from tests.examples import cli, example
from tests.media import echo, echo_session, mirror, with_images
from tests.programs import program, write_program

SHADES = [10, 200, 90]


def video(path, pictures, **tags):
    """Ten frames a second, without loss."""
    with av.open(str(path), "w") as file:
        track = file.add_stream("libx264rgb", 10, {"qp": "0"})
        track.height, track.width, track.pix_fmt = *np.shape(pictures[0])[:2], "rgb24"
        for name, value in tags.items():
            setattr(track.codec_context, name, value)
        for picture in pictures:
            file.mux(track.encode(av.VideoFrame.from_ndarray(np.uint8(picture), "rgb24")))
        file.mux(track.encode())
    return path


def shades(path):
    if path.suffix in (".mp4", ".mkv", ".avi"):
        return video(path, [np.full((16, 16, 3), shade) for shade in SHADES])
    first, *rest = (Image.new("L", (16, 16), shade) for shade in SHADES)
    first.save(path, save_all=True, append_images=rest, duration=100, lossless=True)
    return path


def frames_in(path):
    with av.open(str(path)) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    return Session(mirror(tmp_path_factory.mktemp("m"), "RGB", 16, 16), "cpu")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "gif", "png", "webp", "tif"])
def test_every_picture_runs(suffix, session, tmp_path):
    path = shades(tmp_path / f"a.{suffix}")
    result = session.run({"x": path})
    assert result["y"][:, 0, 0, 0, 0].tolist() == SHADES
    assert [photo.seconds for photo in result.photos] == ([None] * 3 if suffix == "tif" else [0, 0.1, 0.2])
    results = list(session.run_frames({"x": path}))
    assert [each["y"].max() for each in results] == SHADES
    assert [np.max(each.photos[0].source) for each in results] == SHADES
    result.save(tmp_path / "out.mp4")
    np.testing.assert_allclose([x.mean() for _, x in frames_in(tmp_path / "out.mp4")], SHADES, atol=3)


def test_verify_says_that_it_ran_one_frame():
    moving = Path(__file__).parents[2] / "models/samples/moving.gif"
    assert "only the first frame" in cli("verify", example("detector"), "-i", f"image={moving}").stdout


def test_a_thumbnail_is_no_page_nor_a_depth_map_a_frame(session, tmp_path):
    photo, other = Image.new("L", (16, 16), 200), Image.new("L", (4, 4))
    other.encoderinfo = {"tiffinfo": {254: 1}}
    for name in ("a.tif", "a.mpo"):
        photo.save(tmp_path / name, save_all=True, append_images=[other])
        np.testing.assert_array_equal(session.run({"x": tmp_path / name})["y"], np.full((1, 3, 16, 16), 200))


def test_boxes_are_drawn_on_a_video_or_saved_as_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures = np.zeros((3, 161, 321, 3))
    pictures[0, 40:120, 40:120, 0] = pictures[2, 40:120, 200:280, 2] = 255
    run = "run", example("detector"), "-i", f"image={video(tmp_path / 'in.mp4', pictures).name}"
    done = cli(*run, "-o", "out.jsonl")
    assert done.stdout.splitlines()[1] == "in.mp4 at 0.100 s: no detections"
    assert "ran 3 frames" in done.stderr
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    found = [
        (x["frame"], x["seconds"], box["label"], round(box["box"]["left"], -1))
        for x in lines
        for box in x["detections"]
    ]
    assert found == [(0, 0, "red", 40), (2, 0.2, "blue", 200)]
    cli(*run, "-o", "out.mp4")
    cli(*run[:3], "image=in*.mp4", "-o", "all/*.mp4")
    for name in ("out.mp4", "all/in.mp4"):
        times, drawn = zip(*frames_in(tmp_path / name))
        assert times == pytest.approx([0, 0.1, 0.2])
        assert [frame[30:36].max() > 100 for frame in drawn] == [True, False, True]  # The labels.
    cli(*run, "-o", "out.csv")
    assert [line[:5] for line in (tmp_path / "out.csv").read_text().splitlines()[1:]] == ["0,red", "2,blu"]
    assert "use .mp4" in cli(*run, "-o", "out.png", status=1).stderr
    assert "in.mp4" in cli(*run, "-o", "in.mp4", status=1).stderr


def test_each_page_gets_its_boxes(tmp_path):
    pages = [Image.new("RGB", size) for size in ((160, 160), (320, 160))]
    pages[1].paste("red", (40, 40, 120, 120))
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    result = Session(example("detector"), "cpu").run({"image": tmp_path / "a.tif"})
    assert [len(result.detections(page)) for page in (0, 1)] == [0, 1]
    assert result["coordinates"].shape == (2, 1, 4)
    assert [np.shape(Image.open(x))[:2] for x in result.save(tmp_path / "b.png")] == [(160, 160), (160, 320)]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [((0, 1, -1, 0), lambda x: np.rot90(x, -1)), ((0, -1, 1, 0), np.rot90), ((-1, 0, 0, 1), np.fliplr)],
)
def test_a_video_is_turned_as_a_player_turns_it(matrix, shown, session, tmp_path):
    picture = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
    data = bytearray(video(tmp_path / "a.mov", [picture]).read_bytes())
    a, b, c, d = (each << 16 for each in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    (tmp_path / "a.mov").write_bytes(data)
    result = session.run({"x": tmp_path / "a.mov"})["y"][0, 0]
    np.testing.assert_array_equal(result.transpose(1, 2, 0), shown(picture))


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_s_grey_card_is_srgb_s(transfer, session, tmp_path):
    """ITU-R BT.2408 puts it at 26 nits, which is 38% in both systems, and paper white at 203."""
    path = video(tmp_path / "a.mp4", [np.full((16, 16, 3), 97)], color_trc=transfer, color_primaries=9)
    assert session.run({"x": path})["y"].mean() == pytest.approx(
        (1.055 * (26 / 203) ** (1 / 2.4) - 0.055) * 255, abs=2
    )
    bright = video(tmp_path / "b.mp4", [np.full((16, 16, 3), 191)], color_trc=transfer, color_primaries=9)
    assert session.run({"x": bright})["y"].mean() > 235


def test_a_fixed_batch_takes_frames_together(tmp_path):
    session = Session(with_images(echo(tmp_path, "2, 1, 16, 16"), 16, 16, x="Grayscale"), "cpu")
    path = shades(tmp_path / "a.gif")
    assert session.run({"x": path})["y"][:, 0, 0, 0, 0].tolist() == SHADES
    with pytest.raises(Mil2OnnxError, match="cannot be one of a batch"):
        session.run({"x": [path, path]})


def test_an_output_is_fed_back_to_the_next_frame(tmp_path):
    text = program("x[1, 1, 16, 16], total[1, 1, 16, 16]", "y", "y[1, 1, 16, 16] = add(x = x, y = total)")
    source = with_images(write_program(tmp_path, text), 16, 16, x="Grayscale")
    result = Session(source, "cpu", frames=True, feed_back={"y": "total"}).run(
        {"x": shades(tmp_path / "a.mp4")}
    )
    assert result["y"][:, 0, 0, 0, 0].tolist() == np.cumsum(SHADES).tolist()


def test_a_video_that_is_cut_short_says_so(session, tmp_path):
    path = video(tmp_path / "a.mkv", np.random.default_rng(0).integers(0, 256, (30, 16, 16, 3)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.warns(Mil2OnnxWarning, match="may be cut short"):
        session.run({"x": path})


def test_what_cannot_be_read_says_why(session, tmp_path, monkeypatch):
    path = shades(tmp_path / "a.mp4")
    with pytest.raises(Mil2OnnxError, match="has no sound"):
        echo_session(tmp_path, "?", sample_rate=8000).run({"x": path})
    # The second is a playlist, which would have another file read.
    for content in (path.read_bytes()[:300], b"ffconcat version 1.0\nfile a.mp4\n"):
        (tmp_path / "b.mp4").write_bytes(content)
        with pytest.raises(Mil2OnnxError, match=r"cannot read .*b\.mp4"):
            session.run({"x": tmp_path / "b.mp4"})
    with pytest.raises(Mil2OnnxError, match="not those of one"):
        session.run({"x": Image.new("L", (4, 4))}).save(tmp_path / "c.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(Mil2OnnxError, match="pip install av"):
        session.run({"x": path})
