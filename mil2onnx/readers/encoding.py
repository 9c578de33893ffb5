"""Text files in the encodings that editors and shells save them in."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside most ASCII characters.
    head = data[:512]
    for zeros, others, encoding in (
        (head[1::2], head[::2], "utf-16-le"),
        (head[::2], head[1::2], "utf-16-be"),
    ):
        if zeros.count(0) > len(zeros) / 2 and 0 not in others:
            return encoding
    return "utf-8"


def decode(data: bytes) -> tuple[str, str]:
    """The text, and the encoding it was in."""
    encoding = detect_encoding(data)
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError:
        fallback = "cp1252" if encoding == "utf-8" else encoding
        return data.decode(fallback, "replace"), fallback
