"""Undoes what web pages, editors and chat windows do to MIL text. Lines keep their numbers."""

import html
import json
import re
from dataclasses import dataclass

from mil2onnx.errors import Mil2OnnxError

_START = re.compile(r"\bprogram\s*+\(\s*+[0-9]++\.[0-9]++\s*+\)")
_BODY_FOLLOWS = re.compile(r"\s*+(?:[\[{]|//|/\*|\Z)")
_END = re.compile(r"->\s*+\([^()]*+\)\s*+;\s*+\}(?!\s*+->)")
_PRINTED = re.compile(r"^[ \t]*+\w++\[CoreML[0-9]++\]\(|^[ \t]*+block[0-9]++\(\) \{", re.MULTILINE)
_ENTITY = re.compile(r"&(?:lt|gt|quot|nbsp|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});")
_ESCAPED_ARROW = re.compile(r"-&(?:amp;)*+(?:gt|#0*+62|#x0*+3[eE]);")
# A string that is not closed matches too. Otherwise each of its escaped quotes would start a new search.
_QUOTED = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
_RULE_ROW = re.compile(r"[|:\s]*+-[-|:\s]*+")
_NUMBER_CELL = re.compile(r"[0-9]++\s*+\|")
_INVISIBLE = re.compile(rf"({_QUOTED.pattern})|[\u200b-\u200d\u2060\ufeff]")
_UNDECODED = re.compile("[\udc80-\udcff]")  # What decoding leaves of a byte that is not UTF-8.
_WINDOWS_SPACE = re.compile(rf"({_QUOTED.pattern})|\udca0")
_COMMENT = re.compile(rf"({_QUOTED.pattern})|//.*")
_STRIPPED = re.compile(r"\bfunc\s++\w++\s*+\(")


@dataclass(frozen=True)
class CleanText:
    text: str
    repairs: list[str]
    stripped: bool  # Every `<...>` is gone, so the types must be recovered.


def clean(data: bytes, filename: str) -> CleanText:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeDecodeError:
        raise Mil2OnnxError(f"{filename} is not a Core ML model, or its {encoding} text is damaged") from None
    repairs = []

    def repair(what: str, repaired: str) -> str:
        if repaired != text:
            repairs.append(what)
        return repaired

    if encoding != "utf-8":
        repairs.append("a byte-order mark" if encoding == "utf-8-sig" else f"{encoding.upper()} encoding")
    text = repair("Windows or classic Mac line ends", text.replace("\r\n", "\n").replace("\r", "\n"))
    if not _START.search(text):
        raise Mil2OnnxError(_why_not_mil(text, filename))
    text = repair("HTML entities", _without_entities(text))
    text = repair("Markdown table pipes", _without_pipes(text))
    if not text.isascii():
        if '"' not in text:
            text = repair("curly quotes", re.sub("[\u201c\u201d]", '"', text))
        text = repair("Windows' no-break spaces", _WINDOWS_SPACE.sub(lambda found: found[1] or " ", text))
        text = repair("invisible characters", _INVISIBLE.sub(lambda found: found[1] or "", text))
    text = repair("text around the program", _without_surroundings(text))
    if not text.isascii() and (found := _UNDECODED.search(_COMMENT.sub(lambda found: found[1] or "", text))):
        line = found.string.count("\n", 0, found.start()) + 1
        raise Mil2OnnxError(f"line {line} of {filename} is not UTF-8: save the file in that encoding")
    return CleanText(text, repairs, bool(_STRIPPED.search(_QUOTED.sub("", text[: 1 << 16]))))


def _why_not_mil(text: str, filename: str) -> str:
    if _PRINTED.search(text):
        return (
            f"{filename} is coremltools' printed form of a program, which leaves the weights out: "
            "save the model with MLModel.save() and convert that .mlpackage"
        )
    if not text.strip():
        return f"{filename} is empty"
    return f"{filename} is not a Core ML model: it has no 'program(1.x)' line, as MIL text does"


def _without_entities(text: str) -> str:
    if "&" not in text:
        return text
    # In clean text an entity can only be inside a string, where it is the model's own.
    for _ in range(3):
        if not (_ESCAPED_ARROW.search(text) or _ENTITY.search(_QUOTED.sub("", text))):
            break
        text = html.unescape(re.sub(r"&#([0-9]{8})", r"&amp;#\1", text))
    return text


def _without_pipes(text: str) -> str:
    if "|" not in text:
        return text

    def cell(line: str) -> str:
        bare = line.strip()
        if not bare.startswith("|"):
            return line
        if _RULE_ROW.fullmatch(bare):
            return ""
        content = line.rstrip().rstrip("| \t\xa0").lstrip("| \t\xa0")
        if number := _NUMBER_CELL.match(content):
            content = content[number.end() :]
        indent = len(line.rstrip().rstrip("| \t\xa0")) - len(content)
        return " " * indent + content

    return "\n".join(map(cell, text.split("\n")))


def _without_surroundings(text: str) -> str:
    starts = (found for found in _START.finditer(text) if _BODY_FOLLOWS.match(text, found.end()))
    start = next(starts, None)
    if start is None:
        return text
    head, body = text[: start.start()], text[start.start() :]
    if head.strip():
        head = "\n" * head.count("\n") + " " * (len(head) - head.rfind("\n") - 1)
    ends = list(_END.finditer(body))
    tail = body[ends[-1].end() :] if ends else ""
    # More MIL after the last closing brace is damage or a second program, which the parser reports.
    if tail.strip() and not _START.search(tail) and not re.search(r"\bfunc\s++\w++\s*+[<(]|\];", tail):
        body = body[: ends[-1].end()]
    return head + body
