"""Unknown whole numbers, narrowed by rules that run again whenever something they read changes."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from mil2onnx import limits

Rule = Callable[[], None]


class Conflict(Exception):
    """No numbers satisfy the rules."""


class Pending(Exception):
    """A rule needs a number that is not known yet."""


class Exhausted(Exception):
    """The rules have used up their steps."""


class Solver:
    def __init__(self, steps: int) -> None:
        self.running: Rule | None = None
        self.changes = 0
        self._steps = steps
        self._queue: deque[Rule] = deque()
        self._queued: set[Rule] = set()

    def unknown(self, low: int = 1, high: int = limits.DIMENSION) -> Unknown:
        return Unknown(self, low, high)

    def known(self, number: int) -> Unknown:
        return Unknown(self, number, number)

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise Exhausted

    def schedule(self, rules: Iterable[Rule]) -> None:
        for rule in rules:
            if rule not in self._queued:
                self._queued.add(rule)
                self._queue.append(rule)

    def settle(self) -> None:
        while self._queue:
            self.running = self._queue.popleft()
            self._queued.remove(self.running)
            with suppress(Pending):
                self.running()
        self.running = None


class Unknown:
    """A range of numbers. Unknowns found to be equal share one `root`, which holds what is known."""

    def __init__(self, solver: Solver, low: int, high: int) -> None:
        self._solver, self._low, self._high = solver, low, high
        self._parent: Unknown | None = None
        self._readers: dict[Rule, None] = {}
        self._flexible = False
        self.in_weight = False  # On a root: it is a dim of some weight.
        solver.step()

    @property
    def root(self) -> Unknown:
        root = self
        while root._parent:
            self._solver.step()
            root = root._parent
        if root is not self:
            self._parent = root
        self._solver.step()
        if self._solver.running:
            root._readers[self._solver.running] = None
        return root

    @property
    def low(self) -> int:
        return self.root._low

    @property
    def high(self) -> int:
        return self.root._high

    @property
    def number(self) -> int | None:
        root = self.root
        return root._low if root._low == root._high else None

    @property
    def flexible(self) -> bool:
        """Whether it varies with the size of a flexible input."""
        return self.root._flexible and self.number is None

    def require(self) -> int:
        if (number := self.number) is None:
            raise Pending
        return number

    def make_flexible(self) -> None:
        root = self.root
        if not root._flexible:
            root._flexible = True
            root._changed()

    def narrow(self, low: int, high: int) -> None:
        root = self.root
        low, high = max(low, root._low), min(high, root._high)
        if low > high:
            raise Conflict
        if (low, high) != (root._low, root._high):
            root._low, root._high = low, high
            root._changed()

    def fix(self, number: int) -> None:
        self.narrow(number, number)

    def may_equal(self, other: Unknown) -> bool:
        return max(self.low, other.low) <= min(self.high, other.high)

    def equate(self, other: Unknown) -> None:
        kept, merged = self.root, other.root
        if kept is merged:
            return
        kept.narrow(merged._low, merged._high)
        merged.narrow(kept._low, kept._high)
        if kept._low == kept._high:
            return
        if len(kept._readers) < len(merged._readers):
            kept, merged = merged, kept
        if merged._flexible:
            kept.make_flexible()
        kept.in_weight |= merged.in_weight
        merged._parent = kept
        merged._changed()

    def _changed(self) -> None:
        self._solver.changes += 1
        self._solver.schedule(self._readers)
        self._readers = {}


def equate_all(left: Sequence[Unknown], right: Sequence[Unknown]) -> None:
    if len(left) != len(right):
        raise Conflict
    for one, other in zip(left, right):
        one.equate(other)


def bound_sum(terms: Iterable[tuple[int, Unknown]], low: int, high: int) -> None:
    """The sum of each factor times its unknown lies between `low` and `high`."""
    factors: Counter[Unknown] = Counter()
    for factor, unknown in terms:
        if (number := unknown.number) is None:
            factors[unknown.root] += factor
        else:
            low, high = low - factor * number, high - factor * number
    spans = {u: sorted((factor * u.low, factor * u.high)) for u, factor in factors.items() if factor}
    least, most = (sum(span[end] for span in spans.values()) for end in (0, 1))
    if least > high or most < low:
        raise Conflict
    for unknown, (own_least, own_most) in spans.items():
        factor, ends = factors[unknown], (low - most + own_most, high - least + own_least)
        first, last = ends if factor > 0 else ends[::-1]
        unknown.narrow(-(-first // factor), last // factor)
    if len(spans) == 2:
        one, other = spans
        _link(one, other, equal=low == high == 0 and sum(factors.values()) == 0)


def equate_products(left: Sequence[Unknown], right: Sequence[Unknown]) -> None:
    counts = [Counter(u.root for u in side if u.number is None) for side in (left, right)]
    unknowns = [list((counts[0] - counts[1]).elements()), list((counts[1] - counts[0]).elements())]
    factors = [math.prod(u.low for u in side if u.number is not None) for side in (left, right)]
    if 0 in factors:
        return
    for own, other in (0, 1), (1, 0):
        least = factors[other] * math.prod(u.low for u in unknowns[other])
        most = factors[other] * math.prod(u.high for u in unknowns[other])
        if not unknowns[own] and not least <= factors[own] <= most:
            raise Conflict
        for index, unknown in enumerate(unknowns[own]):
            rest = unknowns[own][:index] + unknowns[own][index + 1 :]
            unknown.narrow(
                -(-least // (factors[own] * math.prod(u.high for u in rest))),
                most // (factors[own] * math.prod(u.low for u in rest)),
            )
    if len(unknowns[0]) == len(unknowns[1]) == 1:
        _link(unknowns[0][0], unknowns[1][0], equal=factors[0] == factors[1])


def _link(one: Unknown, other: Unknown, equal: bool) -> None:
    """Two unknowns that determine each other."""
    if equal:
        one.equate(other)
    elif one.flexible or other.flexible:
        one.make_flexible()
        other.make_flexible()
