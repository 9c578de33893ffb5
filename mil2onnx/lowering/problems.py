"""Gathers the ops that cannot be converted, so that they are reported together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mil2onnx.errors import Mil2OnnxError, counted, listing, printable
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.mil.cutting import Step
from mil2onnx.mil.model import Model, Stage
from mil2onnx.mil.opaque import Opaque
from mil2onnx.mil.program import Operation
from mil2onnx.opsets.registry import LOWERINGS

_MOST_SHOWN = 40


@dataclass
class _Problem:
    first: Operation
    reason: str
    cause: Exception | None
    count: int = 1

    def __str__(self) -> str:
        where = f"'{printable(self.first.label)}' at {self.first.place}"
        times = f"{self.count} times, first {where}" if self.count > 1 else f"1 time, {where}"
        return f"{printable(self.first.kind)} ({times}): {self.reason}"


class Problems:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str], _Problem] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, operation: Operation, reason: str, cause: Exception | None = None) -> None:
        if known := self._found.get((operation.kind, reason)):
            known.count += 1
        else:
            self._found[operation.kind, reason] = _Problem(operation, reason, cause)

    def raise_any(self) -> None:
        problems = list(self._found.values())
        if not problems:
            return
        total = sum(problem.count for problem in problems)
        lines = [f"cannot convert {counted(total, 'op')}:", *map(str, problems[:_MOST_SHOWN])]
        if len(problems) > _MOST_SHOWN:
            lines.append(f"and {len(problems) - _MOST_SHOWN} more")
        raise Mil2OnnxError("\n  ".join(lines)) from problems[0].cause


def refuse_opaque_stages(model: Model, steps: Sequence[Step]) -> None:
    """Refuses the last stage that cannot convert, if `steps` need one, and says how to go without it."""
    for stage, function in reversed(steps):
        for params in (operation.params for operation in function.body.operations):
            if isinstance(params, Opaque):
                raise Mil2OnnxError(params.refusal + _way_around(model, stage))


def _way_around(model: Model, stage: Stage) -> str:
    count = 1 + next(index for index, each in enumerate(model.stages) if each is stage)
    if count == len(model.stages):
        return ""
    following = model.stages[count]
    inputs = listing(f"'{feature.name}'" for feature in following.description.signature("").inputs)
    return (
        f". The trained head, from its {following.kind} on, converts alone and then takes {inputs}: "
        f"give `from_stage={model.first_stage + count}`"
    )


def require_lowerings(operations: Iterable[Operation]) -> None:
    """Refuses unsupported ops. It needs no weights, so users learn of them before looking for those."""
    problems = Problems()
    for operation in map(as_named_op, operations):
        if operation.kind != "const" and operation.kind not in LOWERINGS:
            problems.add(operation, "unsupported op; mil2onnx.lowers() can register a lowering for it")
    problems.raise_any()
