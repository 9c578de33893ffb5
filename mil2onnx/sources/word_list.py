"""BERT's vocab.txt as a tokenizer.json. Apps and older repositories have only that file."""

import re
from collections.abc import Mapping
from typing import Any

from mil2onnx.errors import Mil2OnnxError

FILE = "vocab.txt"
_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
# Others, such as the Japanese BERT, have the same file and split words in another way.
_PLAIN_CLASSES = re.compile("(?:(?:Distil|Mobile|Squeeze|Conv)?Bert|Electra)Tokenizer(?:Fast)?")


def as_tokenizer(content: bytes, config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """`config` is tokenizer_config.json. Without it, a vocabulary with no capitals is taken as uncased."""
    pieces = re.split("\r?\n", content.decode("utf-8-sig", "replace").rstrip("\r\n"))
    ids = {piece: index for index, piece in enumerate(pieces)}
    is_plain = _PLAIN_CLASSES.fullmatch(str(config.get("tokenizer_class") or "BertTokenizer"))
    if not is_plain or not {"[UNK]", "[CLS]", "[SEP]"} <= ids.keys():
        raise Mil2OnnxError(
            f"{origin} has no tokenizer.json, and its {FILE} is not a plain BERT's: "
            "save the tokenizer with transformers, and give that folder as `tokenizer`"
        )
    is_cased = any(re.fullmatch("[A-Z][a-z]*", piece) for piece in pieces)
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[piece], "content": piece, **flags} for piece in _SPECIAL if piece in ids],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", not is_cased),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", ids["[CLS]"]],
            "sep": ["[SEP]", ids["[SEP]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
