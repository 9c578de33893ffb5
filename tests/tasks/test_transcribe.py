"""`transcribe`, on tiny models of each layout that understand a language of tones."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Transcriber
from tests.examples import cli
from tests.tasks.tones import MODELS, RATE, SAMPLE, recorded, spoken

PYTORCH = json.loads((MODELS / "expected.json").read_text("utf-8"))
LONG = "do re mi fa - re mi - - - - - - - fa do re mi do re fa mi re do - mi"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIL2ONNX_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "speech-cache"))


def transcript(layout, text, language=None, **options):
    with Transcriber(MODELS / layout, "cpu", **options) as transcriber:
        return transcriber.transcribe(spoken(text), sample_rate=RATE, language=language)


def transcribe(model, *words, status=0):
    return cli("transcribe", MODELS / model, *words, "--ep", "cpu", status=status)


@pytest.mark.parametrize("decoder", ["TextDecoder", "TextDecoderReadsState", "TextDecoderWritesState"])
def test_whisper_gives_pytorchs_segments_and_goes_on_when_its_cache_is_full(decoder):
    found = transcript("whisper", SAMPLE, parts=[decoder])
    assert [[x.start, x.end, x.text] for x in found.segments] == [*PYTORCH["whisper"], [2.1, 2.4, "re"]]
    assert (found.text, found.language) == (SAMPLE, "en")


def test_whisper_detects_the_language_once_or_is_told_it():
    found = transcript("whisper", "fa do - - - - - - re")
    assert (found.text, found.language) == ("vier eins zwei", "de")
    assert transcript("whisper", "do re", "de-AT").text == "eins zwei"
    with pytest.raises(Mil2OnnxError, match="no language 'xx'; its codes are de, en"):
        transcript("whisper", "do", "xx")


def test_a_word_that_the_window_cuts_is_heard_once():
    samples = np.r_[spoken("do - - -"), np.zeros(4000, np.float32), spoken("re mi")]
    with Transcriber(MODELS / "whisper", "cpu") as transcriber:
        found = transcriber.transcribe(samples, sample_rate=RATE)
    assert found.text == "do re mi"
    assert found.segments[1].end == pytest.approx(4.15, abs=0.02)


def test_whisper_suppresses_the_tokens_that_its_configuration_lists():
    shutil.copytree(MODELS / "whisper", "own", ignore=shutil.ignore_patterns("*State.mlpackage"))
    Path("own/generation_config.json").write_text('{"suppress_tokens": [1]}')
    assert "re" not in transcript(Path("own").absolute(), "do re").text


@pytest.mark.parametrize("parts", [[], ["JointDecisionRNNT"], ["RNNTJoint"], ["MelEncoder"]])
def test_transducers_give_pytorchs_text(parts):
    assert transcript("parakeet", SAMPLE, parts=parts).text == PYTORCH["parakeet"]


@pytest.mark.parametrize("model", ["wav2vec2", "wav2vec2/ctc.mlpackage", "parakeet_ctc"])
def test_ctc_gives_pytorchs_text(model):
    assert transcript(model, SAMPLE).text == PYTORCH["wav2vec2"]


@pytest.mark.parametrize("layout", ["whisper", "parakeet", "wav2vec2", "parakeet_ctc"])
def test_a_long_recording_keeps_every_word_and_its_time(layout):
    found = transcript(layout, LONG)
    assert found.text.lower().split() == LONG.replace("-", "").split()
    assert found.segments[-1].start == pytest.approx(len(spoken(LONG)) / RATE - 0.4, abs=0.03)


@pytest.mark.parametrize("layout", ["whisper", "parakeet", "wav2vec2"])
def test_silence_hum_and_hiss_give_no_words(layout):
    hum = 0.5 * np.sin(2 * np.pi * 400 * np.arange(9 * RATE) / RATE)
    hiss = np.random.default_rng(0).normal(0, 0.1, 9 * RATE)
    with Transcriber(MODELS / layout, "cpu") as transcriber:
        for samples in (np.zeros(1), np.zeros(9 * RATE), hum, hiss, hiss[:8000]):
            assert transcriber.transcribe(samples, sample_rate=RATE).segments == []


def test_memory_does_not_grow_with_the_recording():
    peaks = []
    with Transcriber(MODELS / "parakeet_ctc", "cpu") as transcriber:
        for repeats in (8, 32):
            path = recorded("talk.wav", "do re - " * repeats)
            tracemalloc.start()
            transcriber.transcribe(path)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_any_rate_and_channels_and_every_format():
    recorded("talk.flac", "do - re", rate=44_100, channels=2)
    assert transcribe("whisper", "talk.flac").stdout == "do\nre\n"
    for suffix in ("txt", "srt", "vtt", "json"):
        transcribe("whisper", "talk.flac", "-o", f"talk.{suffix}")
    first, second = "00:00:00,100 --> 00:00:00,400\ndo\n", "00:00:01,600 --> 00:00:01,900\nre\n"
    assert Path("talk.txt").read_text() == "do\nre\n"
    assert Path("talk.srt").read_text() == f"1\n{first}\n2\n{second}\n"
    assert Path("talk.vtt").read_text() == f"WEBVTT\n\n{first}\n{second}".replace(",", ".")
    printed = json.loads(transcribe("whisper", "talk.flac", "--json").stdout)
    assert printed == json.loads(Path("talk.json").read_text())
    assert (printed["text"], printed["segments"][1]) == ("do re", {"start": 1.6, "end": 1.9, "text": "re"})


def test_an_array_may_have_any_rate_and_its_channels_first():
    with Transcriber(MODELS / "wav2vec2", "cpu") as transcriber:
        assert transcriber.transcribe([spoken("mi re", 22_050)] * 2, sample_rate=22_050).text == "mi re"
        with pytest.raises(Mil2OnnxError, match="needs its `sample_rate`"):
            transcriber.transcribe(spoken("mi"))


def test_a_damaged_recording_among_many_is_reported_and_the_rest_are_done():
    Path("calls").mkdir()
    recorded("calls/1.wav", "do")
    Path("calls/2.wav").write_bytes(b"RIFF, and then nothing")
    soundfile.write("calls/3.wav", np.full(RATE, np.nan), RATE, "FLOAT")
    recorded("calls/4.wav", "re")
    done = transcribe("wav2vec2", "calls", "-o", "out", "--format", "srt", status=1)
    assert "2.wav" in done.stderr and "3.wav is damaged" in done.stderr
    assert sorted(path.name for path in Path("out").iterdir()) == ["1.srt", "4.srt"]
    lines = map(json.loads, transcribe("wav2vec2", "calls", "--json", status=1).stdout.splitlines())
    assert [line.get("text") for line in lines] == ["do", None, None, "re"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["a.wav", "-o", "a.doc"], 2, "ends in one of .txt"),
        (["a.wav", "b.json", "-o", "a.srt"], 2, "subtitles are a file each"),
        (["b.json", "-o", "b.json"], 1, "both a recording and an output"),
        (["absent.wav"], 1, "absent.wav"),
        (["a.wav", "--part", "Other"], 1, "--part names Other, but the folder has ctc"),
        (["a.wav", "--tokenizer", MODELS / "parakeet"], 1, "has 10 tokens, but the model has 5"),
    ],
)
def test_bad_requests_are_refused(words, status, message):
    shutil.copy(recorded("a.wav", "do"), "b.json")
    assert message in transcribe("wav2vec2", *words, status=status).stderr


def test_a_language_for_a_model_without_any_is_not_ignored_silently():
    with pytest.warns(Mil2OnnxWarning, match="`language` has no effect"):
        assert transcript("wav2vec2", "do", "de").language is None


def test_an_unknown_layout_lists_the_parts_and_the_layouts():
    shutil.copytree(MODELS / "parakeet", "own", ignore=shutil.ignore_patterns("*Joint*", "Mel*"))
    with pytest.raises(Mil2OnnxError) as error:
        Transcriber("own")
    assert "Encoder: mel, mel_length -> encoder, encoder_length" in str(error.value)
    assert "WhisperKit, Parakeet transducer, CTC" in str(error.value)


@pytest.mark.parametrize(("layout", "name"), [("whisper", "WhisperKit"), ("parakeet", "Parakeet transducer")])
def test_a_converted_folder_is_taken_as_its_source_is(layout, name):
    shutil.copytree(MODELS / layout, "source", ignore=shutil.ignore_patterns("*State.*", "*RNNT*", "MelE*"))
    cli("convert", "source", "-o", "out", "--verify")
    assert f"layout: {name}" in cli("inspect", "source").stdout
    shutil.rmtree("source")
    shutil.move("out", "moved")
    assert f"layout: {name}" in cli("inspect", "moved").stdout
    (done,) = mil2onnx.transcribe("moved", recorded("a.wav", SAMPLE), ep="cpu")
    assert done.transcript.text.lower() == SAMPLE


def test_length_goes_to_the_encoder_of_a_folder():
    shutil.copytree(MODELS / "parakeet", "source", ignore=shutil.ignore_patterns("*RNNT*", "MelE*"))
    cli("convert", "source", "-o", "out", "--length", "any")
    with mil2onnx.Session("out/Encoder.onnx", "cpu") as session:
        assert session.run({"mel": np.zeros((1, 4, 9)), "mel_length": 7})["encoder"].shape == (1, 4, 7)
    found = transcript(Path("out").absolute(), SAMPLE)
    assert found.text == PYTORCH["parakeet"]
    assert found.segments[-1].end == pytest.approx(2.1, abs=0.03)


def test_a_ctc_model_takes_its_vocabulary_along():
    assert mil2onnx.inspect(MODELS / "wav2vec2").layout == "CTC"
    mil2onnx.convert(MODELS / "wav2vec2", "out/speech.onnx")
    for model in ("out", "out/speech.onnx"):
        assert transcript(Path(model).absolute(), SAMPLE).text == SAMPLE


def test_only_an_earlier_conversions_configuration_is_replaced():
    Path("out").mkdir()
    Path("out/vocab.json").write_text("mine")
    done = cli("convert", MODELS / "parakeet_ctc", "-o", "out", status=1)
    assert "has another vocab.json" in done.stderr
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]
    for _ in range(2):
        cli("convert", MODELS / "parakeet_ctc", "-o", "new")
        assert len(json.loads(Path("new/vocab.json").read_text("utf-8"))) == 4
        Path("new/vocab.json").write_text("[]")


def test_made_up_sound_is_long_enough_to_run():
    with mil2onnx.Session(MODELS / "parakeet/Preprocessor.mlpackage", "cpu") as session:
        inputs = session.random_inputs()
        assert inputs["audio_length"].item() == inputs["audio_signal"].size > 160
        assert session.run(inputs)["mel"].shape[-1] > 1
