"""Finds the values that must be accurate relative to their own size, however small that is.

A kernel for a sigmoid or a like curve may have a small absolute error. That is harmless in a gate, but not
where the value goes on to a logarithm, a root, a power, a divisor, a comparison or a ranking, or is an
output.
"""

_MAGNIFY = """argsort equal greater greater_equal inverse less less_equal log not_equal reduce_argmax
    reduce_argmin reduce_log_sum rsqrt sqrt topk"""
# A small operand of these can give a result that is as small.
_CARRY = """abs add cast clip concat expand_dims gather identity max_pool maximum minimum mul pow real_div
    reduce_max reduce_mean reduce_min reduce_sum reshape select slice_by_index slice_by_size split squeeze
    stack tile transpose"""
MAGNIFY, CARRY = frozenset(_MAGNIFY.split()), frozenset(_CARRY.split())


def _names(operation, *arguments):
    return {x for name in arguments for x in operation.arguments.get(name, ()) if isinstance(x, str)}


def _magnified(operation):
    if operation.kind == "pow":
        (exponent,) = operation.arguments["y"]
        return _names(operation, "x") if isinstance(exponent, str) or exponent.data.min() < 1 else set()
    if operation.kind == "real_div":
        return _names(operation, "y")
    return operation.names_read() if operation.kind in MAGNIFY else set()


def _gates(product, makers):
    """The sigmoid in `x * sigmoid(x)` or `x * sigmoid(c * x)`, which is an activation like `silu`."""
    factors, gates = _names(product, "x", "y"), set()
    for name in factors & makers.keys():
        if makers[name].kind == "sigmoid":
            logits = _names(makers[name], "x")
            scaled = (makers[x] for x in logits & makers.keys() if makers[x].kind in ("mul", "real_div"))
            if factors & logits.union(*(_names(step, "x", "y") for step in scaled)):
                gates.add(name)
    return gates


def sensitive_values(body):
    """Their names."""
    operations, names = list(body.walk()), set(body.outputs)
    makers = {variable.name: operation for operation in operations for variable in operation.outputs}
    for operation in reversed(operations):
        names |= _magnified(operation)
        if operation.kind in CARRY and any(variable.name in names for variable in operation.outputs):
            names |= operation.names_read() - (
                _gates(operation, makers) if operation.kind == "mul" else set()
            )
    return names
