import html
import re

import pytest

import mil2onnx
from mil2onnx.readers.pasted import clean
from tests.examples import case, example
from tests.programs import snr

SOURCE = example("decoder")
TEXT = (SOURCE / "model.mil").read_text()


def table(text, row="| {} | |"):
    return "\n".join(row.format(line.strip()) for line in text.splitlines())


SPELLINGS = {
    "title": f"Decoder.mlmodelc/model.mil\n\n{TEXT}".encode(),
    "page": f"someone's picture\nA program(1.3) export\nRaw\n12 kB\n{TEXT}\nFooter {{ links }}".encode(),
    "pipes": table(TEXT).encode(),
    "numbered table": ("| line | text |\n|---|:--|\n" + table(TEXT, "| 12 | {} |")).encode(),
    "fence": f"Here it is:\n```mil\n{TEXT}```\nThanks!".encode(),
    "entities": html.escape(TEXT).encode(),
    "entities twice": html.escape(html.escape(TEXT, quote=False)).encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "cp1252": f"Modèle\n{TEXT}".replace(" ", "\xa0").encode("cp1252"),
    "curly quotes": re.sub(r'"([^"]*)"', "\u201c\\1\u201d", TEXT).encode(),
    "zero-width": TEXT.replace(";", ";\u200b").encode(),
    "all at once": f"Title\r\n```\r\n{table(html.escape(TEXT))}\r\n```".encode("utf-16"),
}
WHITESPACE = {
    "tabs": TEXT.replace("    ", "\t").encode(),
    "non-breaking spaces": TEXT.replace(" ", "\xa0").encode(),
    "one line": " ".join(TEXT.split()).encode(),
}


@pytest.mark.parametrize("spelling", [*SPELLINGS, *WHITESPACE])
def test_saved_text_gives_the_clean_result(spelling, tmp_path):
    graphs = []
    for name, data in (
        ("clean.mil", TEXT.encode()),
        ("as saved é.txt", {**SPELLINGS, **WHITESPACE}[spelling]),
    ):
        (tmp_path / name).write_bytes(data)
        report = mil2onnx.convert(
            tmp_path / name, tmp_path / "out.onnx", weights=SOURCE / "weights/weight.bin"
        )
        graphs.append(report.path.read_bytes())
    assert graphs[0] == graphs[1]
    assert len(report.notices) == (spelling in SPELLINGS)


def test_stripped_text_gives_the_clean_graph(tmp_path):
    (tmp_path / "stripped.txt").write_text(" ".join(re.sub("<[^>]*>", "", TEXT).split()))
    report = mil2onnx.convert(tmp_path / "stripped.txt", tmp_path / "out.onnx", weights=SOURCE)
    inputs, expected = case("decoder")
    assert snr(mil2onnx.Session(report.path).run(inputs)["audio"], expected["audio"]) > 70
    assert len(report.notices) == 1
    assert "assuming" in report.notices[0]


def test_a_clean_program_keeps_what_its_strings_hold():
    text = TEXT.replace('"mil2onnx"', '"a &amp; b &lt; | \u200b"')
    cleaned = clean(text.encode(), "m")
    assert (cleaned.text, cleaned.repairs) == (text, [])


def test_errors_keep_the_line_of_the_saved_file(tmp_path):
    (tmp_path / "m.txt").write_text("a\nb\nc\n" + table(TEXT.replace("func main", "fun main")))
    with pytest.raises(mil2onnx.Mil2OnnxError, match="m.txt:7:3: expected 'func'"):
        mil2onnx.convert(tmp_path / "m.txt", tmp_path / "out.onnx")


def test_two_programs_in_one_file_are_not_taken_for_one(tmp_path):
    (tmp_path / "m.txt").write_text(TEXT + TEXT)
    with pytest.raises(mil2onnx.Mil2OnnxError, match="expected the end of the program"):
        mil2onnx.convert(tmp_path / "m.txt", tmp_path / "out.onnx")


def test_a_string_in_an_unknown_encoding_is_refused(tmp_path):
    (tmp_path / "a.mil").write_bytes(TEXT.replace('"', '"é', 1).encode("cp1252"))
    with pytest.raises(mil2onnx.Mil2OnnxError, match="is not UTF-8"):
        mil2onnx.convert(tmp_path / "a.mil", tmp_path)
