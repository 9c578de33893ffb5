"""What a target is made of."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from mil2onnx import limits
from mil2onnx.graph.nodes import Graph
from mil2onnx.graph.rewrite import Rule
from mil2onnx.interface import Interface
from mil2onnx.options import Options
from mil2onnx.placement.views import Objections


class Purpose(StrEnum):
    MEANING = "meaning"  # Reads an idiom as it was meant.
    SAFETY = "safety"  # Avoids an overflow, or what a runtime lacks or gets wrong.
    SPEED = "speed"
    STORAGE = "storage"
    EXPANSION = "expansion"  # Turns a composite into ONNX ops, so no file can do without it.


class Storage(StrEnum):
    """How a file holds the weights that no kernel takes as they are."""

    COMPRESSED = "compressed"  # As the source has them. The runtime expands them as it loads.
    DENSE = "dense"  # In the source's float type.
    EXPANDED = "expanded"  # Dense, in the type that they are computed in.


@dataclass(frozen=True, kw_only=True)
class SweepContext:
    """The facts about a conversion that decide whether a sweep runs."""

    options: Options
    keeps_fp16: bool
    has_state: bool
    storage: Storage
    is_large: bool  # Whether a second copy of its weights would cost too much memory.


@dataclass(frozen=True)
class Sweep:
    """Rules that are tried together, in one pass over the graph."""

    purpose: Purpose
    rules: Sequence[Rule]
    when: Callable[[SweepContext], bool] = lambda _: True
    for_speed: Sequence[Rule] = ()  # Rules for speed that share this pass, whatever its `purpose`.

    def purposes(self) -> dict[Rule, Purpose]:
        return dict.fromkeys(self.rules, self.purpose) | dict.fromkeys(self.for_speed, Purpose.SPEED)


@dataclass(frozen=True, kw_only=True)
class Target:
    precision: str = "fp32"  # The default precision.
    own_options: Sequence[str] = ()  # Options that are errors with a target that does not list them.

    # Its sweeps, by where they go among those that every target has. `sweeps.py` has the order.
    on_caches: Sequence[Sweep] = ()  # These see state read and written as the program has it.
    before_fp16: Sequence[Sweep] = ()
    fusions: Sequence[Sweep] = ()  # These see the composites whole.
    forms: Sequence[Sweep] = ()  # These see only ONNX ops.
    last_rules: Sequence[Rule] = ()  # Forms that any later pass could simplify away.
    after_guards: Sequence[Sweep] = ()  # Forms that the guards would undo.
    # What is done once the sweeps are over, which may change the file's inputs and outputs.
    finish: Callable[[Graph, Interface], tuple[Graph, Interface]] = lambda *unchanged: unchanged
    # The very last step, which keeps from its provider the nodes that it must not get.
    fenced: Callable[[Graph, Interface], Graph] = lambda graph, _: graph
    suits_neural_engine_layout: bool = False  # If not, a transformer in that layout is given the usual one.
    norms_accumulate_in_fp32: bool = False
    kernels_compute_in_fp32: bool = False  # If so, sums and curves stay in fp16. See `half_kernels.py`.

    # Rules that pay on some processors and lose on others. `tune` tries each group on and off.
    tunable: Sequence[Sequence[str]] = ()

    # For a target that writes a folder: the other files in it, by name.
    companions: Callable[[Graph, Interface, Options], Mapping[str, bytes]] | None = None
    inline_weight_bytes: int = 64 * limits.MIB  # Beyond this, weights go in a file of their own.
    content_hash_key: str | None = None  # The metadata key under which its provider wants a hash of the file.

    claimed_ops: Collection[str] = ()  # If its provider chooses after the runtime's optimiser: those it has.
    objections: Objections = lambda nodes: [None] * len(nodes)
