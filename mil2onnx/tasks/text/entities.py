"""Makes entities of a tagger's scores for each token."""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from mil2onnx.mil.types import Array
from mil2onnx.tasks.text.windows import Tokens

_OUTSIDE = "O"
# A tag's first letter gives the word's place in its entity: BIO, BIOES, BILOU and BMES are in use.
_PLACED_TAG = re.compile("([BIESLUM])[-_](.+)")
_STARTS, _ENDS = "BSU", "ESLU"


@dataclass(frozen=True)
class Entity:
    label: str
    start: int  # In characters, so that it is `text[start:end]`.
    end: int
    text: str
    score: float  # The mean of its words' probabilities.


@dataclass
class _Word:
    first_token: int
    start: int
    end: int


def find_entities(text: str, tokens: Tokens, scores: Array, tags: Sequence[str | int]) -> list[Entity]:
    """Groups words into entities by their first token's tag. `scores` has each token's probabilities."""
    groups: list[tuple[str, list[_Word]]] = []
    is_open = False
    for word in _words(text, tokens):
        tag = str(tags[int(scores[word.first_token].argmax())])
        place, label = placed.groups() if (placed := _PLACED_TAG.fullmatch(tag)) else ("I", tag)
        if is_open and place not in _STARTS and groups[-1][0] == label:
            groups[-1][1].append(word)
        elif tag != _OUTSIDE:
            groups.append((label, [word]))
        is_open = tag != _OUTSIDE and place not in _ENDS
    return [
        Entity(
            label,
            start := words[0].start,
            end := words[-1].end,
            text[start:end],
            fmean(float(scores[word.first_token].max()) for word in words),
        )
        for label, words in groups
    ]


def _words(text: str, tokens: Tokens) -> Iterator[_Word]:
    """The tokenizer's words, without the spaces that some tokenizers count in."""
    words: list[_Word] = []
    word_ids = tokens.word_ids
    for index, (start, end) in enumerate(tokens.offsets):
        piece = text[start:end]
        start = end - len(piece.lstrip())
        end = start + len(piece.strip())
        if not words or word_ids[index] != word_ids[index - 1] or _is_apart(text, words[-1], start):
            words.append(_Word(index, start, end))
        elif words[-1].start == words[-1].end:  # Its first piece was only a space.
            words[-1].start, words[-1].end = start, end
        else:
            words[-1].end = max(words[-1].end, end)
    return (word for word in words if word.start < word.end)


def _is_apart(text: str, word: _Word, start: int) -> bool:
    """Whether BERT would start a word here. SentencePiece takes "Paris." or a line of Chinese for one."""
    if word.start == word.end or start < word.end:
        return False
    return any(each.isspace() or _stands_alone(each) for each in text[word.end - 1 : start + 1])


def _stands_alone(character: str) -> bool:
    return (
        character in string.punctuation
        or unicodedata.category(character).startswith("P")
        or unicodedata.name(character, "").startswith("CJK")
    )
