"""The kinds of model that are generated, and how often. The costly kinds are the rarer."""

from dataclasses import dataclass

from tests.differential.case import Case
from tests.differential.moves import (
    conformers,
    control_flow,
    decoders,
    elements,
    extremes,
    images,
    layout,
    long_axes,
    neural_engine,
    padded_texts,
    products,
    transformers,
)
from tests.differential.network import ImageNetworkCase, NetworkCase
from tests.differential.ranges import EXTREME, LONG, MILD, Ranges

_STATELESS = [move for file in (elements, images, layout, products, transformers) for move in file.MOVES]


@dataclass(frozen=True, kw_only=True)
class Family:
    share: int  # Of 100 seeds.
    moves: list
    most_moves: int = 6
    ranges: Ranges = MILD
    form: type = Case
    engines: tuple = (*["plain"] * 12, "session", "session", "webgpu")


FAMILIES = {
    "mixed": Family(share=45, moves=[*control_flow.MOVES, *_STATELESS]),
    "encoder": Family(
        share=5,
        moves=[*neural_engine.MOVES, *padded_texts.MOVES * 4],
        most_moves=1,
        engines=(*["session"] * 10, *["plain"] * 5, "webgpu"),
    ),
    "speech": Family(share=2, moves=conformers.MOVES, most_moves=1, engines=("shortened",)),
    "extreme": Family(share=15, moves=extremes.MOVES, most_moves=2, ranges=EXTREME),
    "long": Family(share=4, moves=long_axes.MOVES, most_moves=1, ranges=LONG),
    "network": Family(share=15, moves=_STATELESS, form=NetworkCase),
    "image-network": Family(share=5, moves=[images.image_layers], most_moves=2, form=ImageNetworkCase),
    "decoder": Family(
        share=7,
        moves=decoders.MOVES,
        most_moves=1,
        ranges=EXTREME,
        engines=(*["session"] * 10, *["plain"] * 5, "webgpu"),
    ),
    "genai": Family(
        share=2, moves=[decoders.language_model], most_moves=1, ranges=EXTREME, engines=("genai",)
    ),
}
