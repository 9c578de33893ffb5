"""The shapes that a flexible input may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace


def shape_text(shape: Sequence[object]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


@dataclass(frozen=True)
class FlexibleShape:
    default: tuple[int, ...] | None = None
    ranges: tuple[tuple[int, int | None], ...] = ()  # Inclusive; None is unbounded.
    enumerated: tuple[tuple[int, ...], ...] = ()
    batched: bool = False  # The shapes above are those of one sample, and the first size may be any from 1.

    def with_first(self, size: int) -> "FlexibleShape":
        """The shapes that start with 1, with `size` in its place."""
        listed = tuple((size, *shape[1:]) for shape in self.enumerated if shape[0] == 1)
        default = (size, *self.default[1:]) if self.default else None
        if listed and default not in listed:
            default = listed[0]
        return FlexibleShape(default, ((size, size), *self.ranges[1:]) if self.ranges else (), listed)

    def has_rank(self, rank: int) -> bool:
        shapes = [*self.enumerated, self.ranges or None, self.default]
        return all(len(shape) == rank for shape in shapes if shape is not None)

    def bounds(self, axis: int) -> tuple[int, int | None]:
        if self.batched and axis == 0:
            return 1, None
        if self.enumerated:
            sizes = [shape[axis] for shape in self.enumerated]
            return min(sizes), max(sizes)
        return self.ranges[axis] if self.ranges else (0, None)

    def objection(self, shape: tuple[int, ...]) -> str | None:
        """Why `shape`, of the right rank, is not allowed, if it is not."""
        if self.batched:
            if shape[0] < 1:
                return "a batch needs at least one sample"
            objection = replace(self, batched=False).objection((1, *shape[1:]))
            return objection and f"for each sample, {objection}"
        if self.enumerated and shape not in self.enumerated:
            return "the model takes only " + ", ".join(map(shape_text, sorted(set(self.enumerated))))
        for axis, (size, (low, high)) in enumerate(zip(shape, self.ranges)):
            if size < low or (high is not None and size > high):
                allowed = f"at least {low}" if high is None else low if low == high else f"{low} to {high}"
                return f"axis {axis} must be {allowed}"
        return None


def combinations(flexible: Mapping[str, FlexibleShape]) -> list[dict[str, tuple[int, ...]]]:
    """The shapes that inputs may have together: the first of each enumerated list, the second, and so on.

    Lists of different lengths cannot be paired, and give no combinations. Nor do those with a batch.
    """
    if any(shape.batched for shape in flexible.values()):
        return []
    lists = {name: shape.enumerated for name, shape in flexible.items() if len(shape.enumerated) > 1}
    if len({len(choices) for choices in lists.values()}) != 1:
        return []
    return [dict(zip(lists, shapes)) for shapes in zip(*lists.values())]
