"""Recordings in and out, whole or window by window."""

import json
import sys
import tracemalloc
import wave
from dataclasses import replace

import av
import numpy as np
import onnx
import pytest
import soundfile
from click.testing import CliRunner

from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session, convert, limits
from mil2onnx.cli import main
from mil2onnx.interface import Interface
from mil2onnx.media import recording_files
from tests.examples import cli
from tests.media import echo, echo_session, with_metadata
from tests.programs import program, write_program

SAMPLES = np.arange(-50, 50) / 64  # Exact in 16 bits.


def recording(folder, samples=SAMPLES, rate=8000, name="a.wav"):
    soundfile.write(folder / name, samples, rate, "PCM_16")
    return folder / name


def summing(folder):
    """Adds each window's samples to a total that it passes on."""
    lines = (
        "part[1] = reduce_sum(x = x, axes = [1], keep_dims = false)",
        "new_total[1] = add(x = total, y = part)",
        "y[1] = identity(x = new_total)",
    )
    return write_program(folder, program("x[1, 16], total[1]", "y, new_total", *lines))


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
@pytest.mark.parametrize("shape", ["100", "1, 100, 1", "?, ?", "1, 1, ?", "?, 100"])
def test_samples_take_the_input_s_axes(shape, name, tmp_path):
    result = echo_session(tmp_path, shape, sample_rate=8000).run({"x": recording(tmp_path, name=name)})["y"]
    assert result.shape[-2 if shape.endswith(", 1") else -1] == 100
    np.testing.assert_array_equal(result.ravel(), SAMPLES)


def test_channels_and_integers(tmp_path):
    both = np.stack([SAMPLES, SAMPLES / 2], axis=1)
    mono, stereo = recording(tmp_path), recording(tmp_path, both, name="b.wav")
    for shape, dtype, path, expected in (
        ("1, 100", "fp32", stereo, [SAMPLES * 0.75]),
        ("1, 2, 100", "fp32", stereo, [both.T]),
        ("100, 2", "fp32", stereo, both),
        ("2, 100", "fp32", mono, [SAMPLES, SAMPLES]),
        ("100", "int32", mono, SAMPLES * 32768),
    ):
        result = echo_session(tmp_path, shape, dtype, sample_rate=8000).run({"x": path})["y"]
        np.testing.assert_array_equal(result, expected)


def test_resampling_keeps_the_pitch_and_drops_what_is_too_high(tmp_path):
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate // 10) / rate) / 3

    path = recording(tmp_path, tone(440, 44100) + tone(12000, 44100), 44100)
    result = echo_session(tmp_path, "?", sample_rate=16000).run({"x": path})["y"]
    np.testing.assert_allclose(result[200:-200], tone(440, 16000)[200:-200], atol=1e-3)
    with pytest.raises(Mil2OnnxError, match="give that as `sample_rate` .*44100 Hz"):
        echo_session(tmp_path, "?").run({"x": path})


def test_a_short_recording_is_padded_and_a_long_one_is_refused(tmp_path):
    path = recording(tmp_path)
    with pytest.warns(Mil2OnnxWarning, match="silence is added"):
        result = echo_session(tmp_path, "120", sample_rate=8000).run({"x": path})["y"]
    np.testing.assert_array_equal(result, np.pad(SAMPLES, (0, 20)))
    with pytest.raises(
        Mil2OnnxError, match=r"100 samples \(0.0125 s\).*takes 80 samples \(0.01 s\).*`frames`"
    ):
        echo_session(tmp_path, "80", sample_rate=8000).run({"x": path})
    with pytest.raises(Mil2OnnxError, match="compute its features"):
        echo_session(tmp_path, "1, 80, 300", sample_rate=8000).run({"x": path})


@pytest.mark.parametrize("form", ["recording", "array", "table"])
def test_frames_feed_their_state_back(form, tmp_path):
    np.savetxt(tmp_path / "a.txt", SAMPLES)
    signal = {"recording": recording(tmp_path), "array": SAMPLES, "table": tmp_path / "a.txt"}[form]
    session = Session(
        summing(tmp_path), "cpu", sample_rate=8000, frames=True, feed_back={"new_total": "total"}
    )
    totals = np.pad(SAMPLES, (0, 12)).reshape(7, 16).sum(axis=1).cumsum()[:, None]
    np.testing.assert_array_equal(session.run({"x": signal})["y"], totals)
    np.testing.assert_array_equal(session.run({"x": signal, "total": 5})["y"], totals + 5)


def test_each_window_ends_in_a_hop_of_new_samples(tmp_path):
    session = echo_session(tmp_path, "1, 16", sample_rate=8000, frames=True, hop=12)
    stream = np.pad(SAMPLES, (4, 8))
    expected = [[stream[start : start + 16]] for start in range(0, 100, 12)]
    np.testing.assert_array_equal(session.run({"x": recording(tmp_path)})["y"], expected)


def test_frames_on_the_screen_and_in_files(tmp_path):
    run = "run", summing(tmp_path), "-i", f"x={recording(tmp_path)}", "--sample-rate", 8000, "--frames"
    assert "--feed-back new_total=total" in cli(*run, status=1).stderr
    assert "takes OUT=IN" in cli(*run, "--feed-back", "total=new_total", status=1).stderr
    assert "cannot be fed back" in cli(*run, "--feed-back", "y=x", status=1).stderr
    assert "only with --frames" in cli(*run[:-1], "--feed-back", "y=total", status=1).stderr
    run += "--feed-back", "new_total=total"
    assert cli(*run, "-o", tmp_path / "out.csv").stdout.startswith("7 frames")
    assert (tmp_path / "out.csv").read_text().split()[:3] == ["seconds,y", "0.0,-10.625", "0.002,-17.25"]
    steps = json.loads(cli(*run, "--random-inputs", "--json").stdout)["steps"]
    assert (steps[1]["seconds"], steps[1]["values"]) == (0.002, {"y": -17.25})


@pytest.mark.parametrize("flags", [[], ["--frames"], ["--frames", "--hop", 12]])
def test_a_sound_comes_back_as_it_went_in(flags, tmp_path):
    both = np.stack([SAMPLES, -SAMPLES], axis=1)
    model = echo(tmp_path, "1, 2, 16" if flags else "1, 2, ?")
    cli(
        "run",
        model,
        "-i",
        f"x={recording(tmp_path, both)}",
        "--sample-rate",
        8000,
        *flags,
        "-o",
        tmp_path / "out.wav",
    )
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert (file.getframerate(), file.getnchannels()) == (8000, 2)
        np.testing.assert_allclose(np.frombuffer(file.readframes(999), "<i2"), both.ravel() * 32768, atol=1)


def test_a_loud_sound_is_not_clipped_and_needs_a_rate(tmp_path):
    run = "run", echo(tmp_path, "100"), "-i", f"x={(SAMPLES * 4).tolist()}", "-o", tmp_path / "out.wav"
    assert "give --sample-rate" in cli(*run, status=1).stderr
    cli(*run, "--sample-rate", 24000)
    samples, rate = soundfile.read(tmp_path / "out.wav")
    assert (samples.tolist(), rate) == ((SAMPLES * 4).tolist(), 24000)


def test_a_piped_recording(tmp_path):
    arguments = [
        "run",
        str(echo(tmp_path, "?")),
        "-i",
        "x=-",
        "--sample-rate=8000",
        "-o",
        str(tmp_path / "out.npy"),
    ]
    CliRunner().invoke(main, arguments, input=recording(tmp_path, name="a.flac").read_bytes())
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), SAMPLES)


def test_what_cannot_be_read_says_why(tmp_path, monkeypatch):
    session, path = echo_session(tmp_path, "?", sample_rate=8000), recording(tmp_path)
    (tmp_path / "bad.wav").write_bytes(path.read_bytes()[:20])
    with pytest.raises(Mil2OnnxError, match="cannot read the recording"):
        session.run({"x": tmp_path / "bad.wav"})
    with pytest.raises(Mil2OnnxError, match="is empty"):
        session.run({"x": recording(tmp_path, [], name="empty.wav")})
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(Mil2OnnxError, match="pip install soundfile soxr"):
        session.run({"x": path})


@pytest.mark.parametrize("name", ["a.mp3", "a.m4a"])
def test_a_compressed_recording_has_no_seams_between_blocks(name, tmp_path):
    sound = np.float32(np.sin(np.arange(150_000) / 20)[:, None] * [0.5, 0.2])
    if name == "a.mp3":
        soundfile.write(tmp_path / name, sound, 44100)
    else:
        with av.open(str(tmp_path / name), "w") as file:
            track, frame = (
                file.add_stream("aac", 44100, {"b": "320k", "aac_is": "0", "aac_pns": "0"}),
                av.AudioFrame.from_ndarray(sound.T.copy(), "fltp"),
            )
            frame.rate, frame.pts = 44100, 0
            file.mux([*track.encode(frame), *track.encode()])
    result = echo_session(tmp_path, "?, 2", sample_rate=44100).run({"x": tmp_path / name})["y"]
    np.testing.assert_allclose(result[2000:148_000], sound[2000:148_000], atol=0.05)


def test_a_long_recording_is_never_held_whole(tmp_path):
    samples = np.arange(4_000_000) % 101 / 128
    path, line = recording(tmp_path, samples), "y[1] = reduce_sum(x = x, axes = [1], keep_dims = false)"
    session = Session(
        write_program(tmp_path, program("x[1, 50000]", "y", line)), "cpu", sample_rate=8000, frames=True
    )
    session.run({"x": recording(tmp_path, name="short.wav")})
    tracemalloc.start()
    result = session.run({"x": path})["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result[:, 0], samples.reshape(80, -1).sum(axis=1), rtol=1e-5)
    assert peak < len(samples)  # A quarter of what they take as float32.


@pytest.mark.parametrize(
    ("shape", "reason"), [("1, 80", "window by window"), ("?", "take over"), ("80, 80", "features")]
)
def test_what_the_header_rules_out_is_not_read(shape, reason, tmp_path, monkeypatch):
    session, path = echo_session(tmp_path, shape, sample_rate=8000), recording(tmp_path, np.zeros(9000))
    monkeypatch.setattr(recording_files, "blocks", None)
    monkeypatch.setattr(limits, "RECORDING_BYTES", 1000)
    with pytest.raises(Mil2OnnxError, match=reason):
        session.run({"x": path})


def test_the_outputs_of_all_frames_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FRAMES_BYTES", 200)
    with pytest.raises(Mil2OnnxError, match="outputs of all frames"):
        echo_session(tmp_path, "16", sample_rate=8000, frames=True).run({"x": recording(tmp_path)})


def test_the_metadata_gives_the_rate_and_the_hop(tmp_path):
    source = with_metadata(echo(tmp_path, "16"), sampleRate="8000.0", hop=10)
    result = Session(source, "cpu", frames=True).run({"x": recording(tmp_path)})["y"]
    np.testing.assert_array_equal(result[:, 6:].ravel(), SAMPLES)


def test_a_sound_classifier_labels_each_window_unasked(tmp_path):
    model = onnx.load(
        convert(with_metadata(echo(tmp_path, "1, 12"), sample_rate=8000, hop=6), tmp_path / "m.onnx").path
    )
    interface = Interface.from_metadata({each.key: each.value for each in model.metadata_props})
    scores = replace(interface.outputs[0], role="probabilities")
    onnx.helper.set_model_props(
        model, replace(interface, outputs=(scores,), labels=tuple("abcdefghijkl")).to_metadata()
    )
    onnx.save(model, tmp_path / "m.onnx")
    run = (
        "run",
        tmp_path / "m.onnx",
        "-i",
        f"x={recording(tmp_path, np.repeat([1, 5, 2, 3, 0, 0, 4], 3) / 8)}",
    )
    steps = json.loads(cli(*run, "--json").stdout)["steps"]
    found = [(step["seconds"] * 8000, step["labels"][0]["label"]) for step in steps]
    assert found == [(0, "d"), (6, "d"), (12, "g")]
    assert "d in 2 of 3, g in 1 of 3" in cli(*run[:3], f"x={tmp_path / '*.wav'}").stdout
