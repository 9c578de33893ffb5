"""`run` over a folder or a pattern, and the files that it may not write over."""

import csv
import errno
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mil2onnx
from mil2onnx.disk.own_files import RECORD_NAME
from mil2onnx.media import array_files
from tests.examples import EXAMPLES, cli, example, needs_links
from tests.media import echo, with_images
from tests.programs import main_function, program, write_program


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".png", ".JPG")):
            Image.new("RGB", (20, 10), content).save(name)
        else:
            Path(name).write_text(content)


def names_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != RECORD_NAME)
    return sorted(path.relative_to(folder).as_posix() for path in files)


def counter():
    """Adds x to its state, and gives the sum."""
    kind = "tensor<fp32, [1]>"
    body = (
        f"{kind} r = read_state(input = s); {kind} y = add(x = r, y = x); write_state(input = s, data = y);"
    )
    return write_program(".", main_function(f"fp32 x, state<{kind}> s", body, "y"))


def test_one_bad_file_does_not_stop_the_rest():
    write({"in/10.png": "red", "in/2.png": "blue", "in/2.JPG": "lime", "in/3.jpg": "cut", "in/notes.txt": ""})
    write({"in/._2.jpg": "what macOS leaves"})
    result = cli("run", example("classifier"), "-i", "image=in", "-o", "out", "--json", status=1)
    lines = list(map(json.loads, result.stdout.splitlines()))
    assert [Path(line["file"]).name for line in lines] == ["2.JPG", "2.png", "3.jpg", "10.png"]
    assert "cannot read the image" in lines.pop(2)["error"]
    assert [line["labels"][0]["label"] for line in lines] == ["green", "blue", "red"]
    assert names_in("out") == ["10.npz", "2.JPG.npz", "2.png.npz", "results.jsonl"]
    assert np.load("out/2.png.npz")["classLabel"].tolist() == ["blue"]
    assert Path("out/results.jsonl").read_text() == result.stdout
    assert "skipped in in: notes.txt" in result.stderr
    assert "ran 3 files, and 1 failed" in result.stderr


def test_a_pattern_keeps_its_folders_and_chooses_the_format():
    write({"in/a/x.txt": "1", "in/b/x.txt": "2", "in/b/x.md": "3"})
    run = "run", echo(".", "1"), "-i", "x=in/**/*.txt", "-o"
    assert [line.split()[-1] for line in cli(*run, "out/*.json").stdout.splitlines()] == ["1", "2"]
    assert names_in("out") == ["a/x.json", "b/x.json", "results.jsonl"]
    assert json.loads(Path("out/b/x.json").read_text()) == {"y": [2]}
    cli(*run, "all.jsonl")
    assert len(Path("all.jsonl").read_text().splitlines()) == 2
    assert "is one file" in cli(*run, "one.npz", status=1).stderr
    assert "no file matches" in cli(*run[:3], "x=in/*.npy", status=1).stderr
    assert "has no file for input 'x'" in cli(*run[:3], "x=in", status=1).stderr


def test_a_fixed_batch_is_filled_with_photos():
    write({f"in/{shade}.png": (shade,) * 3 for shade in (1, 2, 4, 5)} | {"in/3.jpg": "cut"})
    model = with_images(echo(".", "2, 3, 4, 4"), 4, 4, x="RGB")
    cli("run", model, "-i", "x=in", "-o", "out/*.npy", status=1)
    assert names_in("out") == ["1.npy", "2.npy", "4.npy", "5.npy", "results.jsonl"]
    for shade in (1, 2, 4, 5):
        assert np.load(f"out/{shade}.npy").tolist() == np.full((1, 3, 4, 4), shade).tolist()


def test_the_folders_of_two_inputs_are_paired_by_name():
    write({"a/1.txt": "1", "a/2.txt": "2", "a/3.txt": "3", "b/1.json": "10", "b/3.json": "30"})
    model = write_program(".", program("a[1], b[1]", "y", "y[1] = add(x = a, y = b)"))
    result = cli("run", model, "-i", "a=a", "-i", "b=b", status=1)
    assert [line.split()[-1] for line in result.stdout.splitlines()] == ["11", "33"]
    assert "2.txt: input b has no file of this name" in result.stderr


def test_each_file_starts_from_the_same_state():
    write({"in/a.txt": "1", "in/b.txt": "2", "s.json": '{"s": [10]}'})
    for flags, sums in (([], ["1", "2"]), (["--load-state", "s.json"], ["11", "12"])):
        lines = cli("run", counter(), "-i", "x=in", *flags).stdout.splitlines()
        assert [line.split()[-1] for line in lines] == sums


@pytest.mark.parametrize(
    "flags",
    [
        "-i x=1 -o o.npz --save-state o.npz",
        "-i x=1 -o o.npz --save-state in/../o.npz",
        pytest.param("-i x=1 -o in/o.npz --save-state link/o.npz", marks=needs_links),
        "-i x=1 --load-state s.json -o s.json",
        "-i x=in/a.json -o in/a.json",
        "-i x=in/a.json --save-state in/a.json",
        "--inputs in/a.json -o ./in/a.json",
        "-i x=in -o in/*.json",
        "-i x=in -o test.mlmodelc",
        "-i x=1 -o o.npz --save-state test.mlmodelc/model.mil",
    ],
)
def test_nothing_is_written_over_an_input_the_model_or_another_output(flags):
    write({"in/a.json": '{"x": 1}', "s.json": '{"s": [10]}'})
    if "link" in flags:
        Path("link").symlink_to("in")
    model = counter()
    before = {name: Path(name).read_bytes() for name in names_in(".")}
    assert "choose another" in cli("run", model, *flags.split(), status=1).stderr
    assert {name: Path(name).read_bytes() for name in names_in(".")} == before


def test_state_may_replace_the_state_that_it_started_from():
    cli("run", counter(), "-i", "x=2", "--save-state", "s.npz")
    cli("run", counter(), "-i", "x=3", "--load-state", "s.npz", "--save-state", "s.npz")
    assert np.load("s.npz")["s"].tolist() == [5]


@pytest.mark.parametrize(
    ("output", "name"),
    [
        ("out", "out/b.npz"),
        ("out", "out/results.jsonl"),
        ("out", "out/results.partial.jsonl"),
        ("out/*.json", "out/b.json"),
        ("all.csv", "all.csv"),
    ],
)
def test_only_the_files_of_an_earlier_run_are_replaced(output, name):
    write({"in/a.txt": "1", "in/b.txt": "2"})
    run = "run", echo(".", "1"), "-i", "x=in", "-o", output
    cli(*run)
    assert "ran 2 files;" in cli(*run).stderr
    write({name: "the user's"})
    assert "move it" in cli(*run, status=1).stderr
    assert Path(name).read_text() == "the user's"


def stop_at_the_third_file(model, **options):
    def stop(report):
        if report["file"].stem == "3":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mil2onnx.run(model, {"x": "in"}, output="out", on_report=stop, **options)


def test_a_stopped_run_goes_on_with_what_is_left_or_has_changed():
    write({f"in/{n}.txt": str(n) for n in range(1, 5)})
    model = echo(".", "1")
    stop_at_the_third_file(model)
    journal = Path("out/results.partial.jsonl")
    assert len(journal.read_text().splitlines()) == 3
    journal.write_text(journal.read_text() + '{"fingerprint": "cut sho')
    write({"in/2.txt": "20"})
    Path("out/3.npz").unlink()
    assert "ran 3 files after the 1 of a stopped run" in cli("run", model, "-i", "x=in", "-o", "out").stderr
    reports = list(map(json.loads, Path("out/results.jsonl").read_text().splitlines()))
    assert [report["outputs"]["y"]["max"] for report in reports] == [1, 20, 3, 4]
    assert names_in("out") == ["1.npz", "2.npz", "3.npz", "4.npz", "results.jsonl"]


def test_a_run_with_other_options_or_another_model_starts_again():
    write({f"in/{n}.txt": str(n) for n in range(1, 5)})
    stop_at_the_third_file(echo(".", "1"), precision="source")
    assert not any("resumed" in report for report in mil2onnx.run(echo(".", "1"), {"x": "in"}, output="out"))
    stop_at_the_third_file(echo(".", "1"))
    assert not any("resumed" in report for report in mil2onnx.run(echo(".", "?"), {"x": "in"}, output="out"))


def test_a_full_disk_stops_the_run_and_keeps_the_results(monkeypatch):
    write({f"in/{n}.txt": str(n) for n in range(1, 5)})
    run, write_npz = ("run", echo(".", "1"), "-i", "x=in", "-o", "out"), array_files.write_npz

    def fill_up(path, arrays):
        if path.stem == "3":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_npz(path, arrays)

    with monkeypatch.context() as patch:
        patch.setattr(array_files, "write_npz", fill_up)
        assert "the results of 2 files are kept" in cli(*run, status=1).stderr
    assert "ran 2 files after the 2 of a stopped run" in cli(*run).stderr


def test_the_labels_of_a_folder_make_one_table():
    write({"in/a.png": "red", "in/b.jpg": "cut", "in/c.png": "blue"})
    cli("run", example("classifier"), "-i", "image=in", "-o", "labels.csv", status=1)
    header, *rows = csv.reader(Path("labels.csv").read_text().splitlines())
    assert header == ["file", "label", "probability", "error"]
    assert [(Path(row[0]).name, row[1], bool(row[3])) for row in rows] == [
        ("a.png", "red", False),
        ("b.jpg", "", True),
        ("c.png", "blue", False),
    ]


def test_boxes_and_single_values_make_a_table_too_and_arrays_do_not():
    cli("run", example("detector"), "-i", f"image={EXAMPLES / 'samples/photos'}", "-o", "boxes.csv")
    boxes = list(csv.DictReader(Path("boxes.csv").read_text().splitlines()))
    assert (len(boxes), boxes[0]["label"], boxes[0]["left"]) == (3, "green", "80.0")
    write({"in/a.txt": "-1"})
    cli("run", echo(".", "1"), "-i", "x=in", "-o", "values.csv")
    assert Path("values.csv").read_text().splitlines()[1].endswith("a.txt,-1.0,")
    assert "gives arrays" in cli("run", echo(".", "2"), "-i", "x=in", "-o", "x.csv", status=1).stderr
