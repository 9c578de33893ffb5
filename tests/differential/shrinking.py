"""Cuts a failing case down to a small one that fails in the same way."""

from dataclasses import replace

from mil2onnx.mil.program import Block
from tests.differential.case import Feed
from tests.differential.checking import fault_of
from tests.differential.engines import SkippedError
from tests.differential.reference import InvalidError

_PLAINEST_OPTIONS = {"target": "portable", "precision": "fp32", "expand_weights": False, "arch": "arm"}


def names_read(operations):
    return {name for operation in operations for name in operation.names_read()}


def _needed(block):
    """Without the operations that neither an output nor a state depends on."""
    live, kept = set(block.outputs), []
    for operation in reversed(block.operations):
        writes_state = any(each.kind == "write_state" for each in Block([], [operation], []).walk())
        if writes_state or any(variable.name in live for variable in operation.outputs):
            kept.append(replace(operation, blocks=list(map(_needed, operation.blocks))))
            live |= kept[-1].names_read()
    return replace(block, operations=kept[::-1])


def _with_body(case, operations, outputs, more_feeds=()):
    body = _needed(Block([], operations, outputs))
    read = {*outputs, *names_read(body.operations)}
    return replace(case, body=body, feeds=[f for f in (*case.feeds, *more_feeds) if f.variable.name in read])


def _as_feeds(case, operation):
    """Inputs that stand for the results of an operation."""
    for variable in operation.outputs:
        arrays = {run: each.values[variable.name] for run, each in case.exact.items()}
        yield Feed(variable, {run: x.astype(variable.type.dtype.numpy) for run, x in arrays.items()})


def _fewer_outputs(case):
    operations, outputs = case.body.operations, case.body.outputs
    for operation in operations:
        for variable in operation.outputs:
            smaller = _with_body(case, operations, [variable.name])
            if len(outputs) > 1 or len(smaller.body.operations) < len(operations):
                yield smaller
    for name in outputs if len(outputs) > 1 else ():
        yield _with_body(case, operations, [other for other in outputs if other != name])


def _fewer_operations(case):
    operations, outputs = case.body.operations, case.body.outputs
    for operation in reversed(operations):
        is_constant = operation.kind.startswith("const")
        if not is_constant and not any(variable.name in outputs for variable in operation.outputs):
            others = [other for other in operations if other is not operation]
            yield _with_body(case, others, outputs, list(_as_feeds(case, operation)))


def _plainer_settings(case):
    for run in case.runs if len(case.runs) > 1 else ():
        yield replace(case, runs=tuple(other for other in case.runs if other != run))
    if case.engine in ("cuda", "session", "webgpu"):
        yield replace(case, engine="plain")
    for name, value in _PLAINEST_OPTIONS.items():
        if case.options[name] != value and (name != "target" or case.engine not in ("webgpu", "genai")):
            yield replace(case, options=case.options | {name: value})
    if not case.declares_sizes:
        yield replace(case, declares_sizes=True)


def _first_failing(candidates, kind, worker):
    for candidate in candidates:
        try:
            fault = candidate.is_valid() and fault_of(candidate, worker)
        except (InvalidError, SkippedError):
            continue
        if fault and fault.kind == kind:
            return candidate, fault
    return None


def shrink(case, fault, worker):
    """The smallest case found, and its fault."""
    for candidates in (_fewer_outputs, _fewer_operations, _plainer_settings):
        while smaller := _first_failing(candidates(case), fault.kind, worker):
            case, fault = smaller
    return case, fault
