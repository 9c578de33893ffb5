"""The shapes that a flexible input may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


def shape_text(shape: Sequence[object]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


@dataclass(frozen=True)
class FlexibleShape:
    default: tuple[int, ...] | None = None
    ranges: tuple[tuple[int, int | None], ...] = ()  # Inclusive; None is unbounded.
    enumerated: tuple[tuple[int, ...], ...] = ()

    def has_rank(self, rank: int) -> bool:
        shapes = [*self.enumerated, self.ranges or None, self.default]
        return all(len(shape) == rank for shape in shapes if shape is not None)

    def bounds(self, axis: int) -> tuple[int, int | None]:
        if self.enumerated:
            sizes = [shape[axis] for shape in self.enumerated]
            return min(sizes), max(sizes)
        return self.ranges[axis] if self.ranges else (0, None)

    def objection(self, shape: tuple[int, ...]) -> str | None:
        """Why `shape`, of the right rank, is not allowed, if it is not."""
        if self.enumerated and shape not in self.enumerated:
            return "the model takes only " + ", ".join(map(shape_text, sorted(set(self.enumerated))))
        for axis, (size, (low, high)) in enumerate(zip(shape, self.ranges)):
            if size < low or (high is not None and size > high):
                allowed = f"at least {low}" if high is None else low if low == high else f"{low} to {high}"
                return f"axis {axis} must be {allowed}"
        return None


def combinations(flexible: Mapping[str, FlexibleShape]) -> list[dict[str, tuple[int, ...]]]:
    """The shapes that inputs may have together: the first of each enumerated list, the second, and so on.

    Lists of different lengths cannot be paired, and give no combinations.
    """
    lists = {name: shape.enumerated for name, shape in flexible.items() if len(shape.enumerated) > 1}
    if len({len(choices) for choices in lists.values()}) != 1:
        return []
    return [dict(zip(lists, shapes)) for shapes in zip(*lists.values())]
