"""Symbolic sizes: polynomials over atoms with known bounds. Whatever is decidable becomes an `int`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn, TypeAlias, cast

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.shapes import shape_text

_serials = itertools.count()
_OPERATORS = ("floordiv", "max", "min", "formula")
_MOST_TERMS, _MOST_FACTORS = 16, 8  # The limits for a tensor's element, or for a product of sums.
# A larger formula becomes one atom, or else it could double with each axis and with each op.
_MOST_OPEN_TERMS, _MOST_OPEN_FACTORS = 64, 16
_HUGE = 2**512  # A bound is loosened beyond this, where Python could soon not mix it with a float.


class Atom:
    """An integer known only at run time.

    Kinds: "input" is a dim of a model input, "size" any other dim, "item" an element of a tensor,
    and "floordiv", "max", "min", "broadcast" and "position" (an index as Slice clamps it) are computed
    from `operands`. A "formula" stands for its one operand, which is too long to keep written out.
    """

    __slots__ = (
        "depth",
        "derived",
        "high",
        "is_item",
        "kind",
        "low",
        "name",
        "operands",
        "required",
        "serial",
    )

    def __init__(self, kind: str, low: float, high: float, operands: tuple[Dim, ...] = (), name: str = ""):
        self.kind, self.low, self.high, self.operands, self.name = kind, low, high, operands, name
        self.serial = next(_serials)
        self.required: int | None = None  # Set once an op turns out to accept only one value of it.
        self.is_item: bool = kind == "item" or (kind == "formula" and has_items(operands[0]))
        self.derived: dict[object, Dim] = {}
        # How many operators it takes to compute this from the inputs' dims; infinite if that cannot be done.
        self.depth: float = 0 if kind == "input" else math.inf
        if kind in _OPERATORS:
            self.depth = 1 + max(atom.depth for operand in operands for atom in atoms(operand))


Monomial: TypeAlias = tuple[Atom, ...]


class Symbolic:
    """A size that is a polynomial in atoms. Formulas are compared: `a != b` is "not known to be equal"."""

    __slots__ = ("_hash", "high", "low", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._hash = terms, hash(terms)
        self.low: float = 0
        self.high: float = 0
        for monomial, factor in terms:
            low: float = factor
            high: float = factor
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
                low, high = min(corners), max(corners)
                if low < -_HUGE or high > _HUGE:
                    low = -math.inf if low < -_HUGE else min(low, _HUGE)
                    high = math.inf if high > _HUGE else max(high, -_HUGE)
            self.low, self.high = self.low + low, self.high + high

    @property
    def atom(self) -> Atom | None:
        """The atom, if the whole formula is that one atom."""
        (monomial, factor), *rest = self.terms
        return monomial[0] if factor == 1 and len(monomial) == 1 and not rest else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __bool__(self) -> NoReturn:
        raise TypeError("a symbolic size has no truth value")

    def __repr__(self) -> str:
        return self.atom.name if self.atom and self.atom.name else "?"

    def __add__(self, other: Dim) -> Dim:
        return _polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        counts = len(self.terms), len(_terms(other))
        if min(counts) > 1 and math.prod(counts) > _MOST_TERMS:
            return _as_one_atom(self) * _as_one_atom(other)
        return _polynomial(
            (tuple(sorted(a + b, key=_serial)), m * n) for a, m in self.terms for b, n in _terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def _serial(atom: Atom) -> int:
    return atom.serial


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Symbolic) else (((), int(dim)),)


def _order(term: tuple[Monomial, int]) -> tuple[int, list[int], int]:
    return -len(term[0]), [atom.serial for atom in term[0]], term[1]


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    result = Symbolic(tuple(sorted(kept, key=_order)))
    is_long = len(kept) > _MOST_OPEN_TERMS or any(len(m) > _MOST_OPEN_FACTORS for m, _ in kept)
    return _as_one_atom(result) if is_long else result


def _as_one_atom(dim: Dim) -> Dim:
    return derived("formula", (dim,), low(dim), high(dim))


def of_atom(atom: Atom) -> Dim:
    return int(atom.low) if atom.low == atom.high else Symbolic((((atom,), 1),))


def unknown(low: float = 0, high: float = math.inf, kind: str = "size", name: str = "") -> Dim:
    """A new atom, equal to no other."""
    return of_atom(Atom(kind, low, high, name=name))


def derived(kind: str, operands: tuple[Dim, ...], low: float = 0, high: float = math.inf) -> Dim:
    """The atom that is computed from these operands, made only once. One operand must be symbolic."""
    newest = max((atom for operand in operands for atom in atoms(operand)), key=_serial)
    if (kind, operands) not in newest.derived:
        low, high = (low if low > -(2**63) else -math.inf), (high if high < 2**63 else math.inf)
        newest.derived[kind, operands] = of_atom(Atom(kind, low, high, operands))
    return newest.derived[kind, operands]


def atoms(dim: Dim) -> Iterator[Atom]:
    return (atom for monomial, _ in _terms(dim) for atom in monomial)


def low(dim: Dim) -> float:
    return dim.low if isinstance(dim, Symbolic) else dim


def high(dim: Dim) -> float:
    return dim.high if isinstance(dim, Symbolic) else dim


def has_items(dim: Dim) -> bool:
    """Whether a tensor's values are among its terms."""
    return any(atom.is_item for atom in atoms(dim))


def is_size(dim: Dim) -> bool:
    """Whether this is a plain size, and cannot be a -1 or a 0 that came in with a tensor's values."""
    return low(dim) >= 1 or (low(dim) == 0 and not has_items(dim))


def is_unwieldy(dim: Dim) -> bool:
    terms = _terms(dim)
    return len(terms) > _MOST_TERMS or any(len(m) > _MOST_FACTORS or abs(n) >= 2**63 for m, n in terms)


def static(dims: Sequence[Dim]) -> tuple[int, ...] | None:
    return None if Symbolic in map(type, dims) else cast("tuple[int, ...]", tuple(dims))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    if a == b:
        return 1
    (divisor, factor), *rest = _terms(b)
    if rest or not factor:
        return None
    terms = []
    for monomial, count in _terms(a):
        left = list(monomial)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if count % factor:
            return None
        terms.append((tuple(left), count // factor))
    return _polynomial(terms)


def _floordiv(a: Dim, b: Dim) -> Dim:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Symbolic):
        plain = low(a) >= 0 and b.low >= 0
        return derived("floordiv", (a, b), 0 if plain else -math.inf, high(a) if plain else math.inf)
    if b == 0:
        raise Mil2OnnxError("a size is divided by zero")
    if b < 0:
        return _floordiv(-a, -b)
    whole = _polynomial((m, n // b) for m, n in _terms(a) if n % b == 0 or not m)
    rest = a - whole * b
    if not isinstance(rest, Symbolic):
        return whole + rest // b
    least, most = (bound if math.isinf(bound) else bound // b for bound in (rest.low, rest.high))
    return whole + derived("floordiv", (rest, b), least, most)


def ceil_div(a: Dim, b: int) -> Dim:
    return (a + (b - 1)) // b


def _sorted(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(sorted(dims, key=lambda dim: [_order(term) for term in _terms(dim)]))


def maximum(a: Dim, b: Dim) -> Dim:
    if low(a - b) >= 0:
        return a
    if high(a - b) <= 0:
        return b
    return derived("max", _sorted((a, b)), max(low(a), low(b)), max(high(a), high(b)))


def minimum(a: Dim, b: Dim) -> Dim:
    if low(a - b) >= 0:
        return b
    if high(a - b) <= 0:
        return a
    return derived("min", _sorted((a, b)), min(low(a), low(b)), min(high(a), high(b)))


def same(a: Dim, b: Dim, what: str) -> Dim:
    """The size that both must have. If only one value of an atom makes them equal, that is noted."""
    difference = a - b
    if not isinstance(difference, Symbolic):
        if difference:
            raise Mil2OnnxError(f"{what} differ: {a} and {b}")
        return a
    (monomial, factor), *rest = difference.terms
    if len(monomial) == 1 and len(rest) == 1:
        other_monomial, constant = rest[0]
        if not other_monomial and constant % factor == 0:  # The difference is factor * atom + constant.
            monomial[0].required = -constant // factor
    return a if isinstance(b, Symbolic) else b


def broadcast(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] or not shape for shape in shapes):
        return shapes[0]
    result: list[Dim] = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = set(column) - {1}
        fixed = [size for size in sizes if not isinstance(size, Symbolic)]
        if len(fixed) > 1:
            raise Mil2OnnxError(f"shapes {' and '.join(map(shape_text, shapes))} do not broadcast")
        if fixed or len(sizes) < 2:
            result.append(fixed[0] if fixed else next(iter(sizes), 1))
        else:
            parts = _sorted({part for size in sizes for part in _broadcast_parts(size)})
            least = max(map(low, parts)) if min(map(low, parts)) >= 1 else 0
            result.append(derived("broadcast", parts, least, max(map(high, parts))))
    return tuple(reversed(result))


def may_stretch(size: Dim, other: Dim) -> bool:
    """Whether a run can have 1 for `size`, and broadcast it to a different `other`."""
    return low(size) <= 1 <= high(size) and broadcast((size,), (other,)) != (size,)


def _broadcast_parts(size: Dim) -> tuple[Dim, ...]:
    atom = size.atom if isinstance(size, Symbolic) else None
    return atom.operands if atom and atom.kind == "broadcast" and len(atom.operands) < 8 else (size,)


def slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    """How many elements ONNX's Slice takes."""
    if step == 0:
        raise Mil2OnnxError("a stride is 0")

    def position(index: Dim, first: int, last: Dim) -> Dim:
        if abs(low(index)) >= 2**31 - 1 and not isinstance(index, Symbolic):
            return last if index > 0 else first
        if low(index) < 0 <= high(index):
            return derived("position", (index, size, first, last), first, high(last))
        return minimum(index if low(index) >= 0 else maximum(index + size, first), last)

    if step > 0 and start == -1 and position(end, 0, size) == size:
        return minimum(size, 1)  # The general formula would not show that this is at most 1.
    if step > 0:
        return ceil_div(maximum(position(end, 0, size) - position(start, 0, size), 0), step)
    return ceil_div(maximum(position(start, 0, size - 1) - position(end, -1, size - 1), 0), -step)
