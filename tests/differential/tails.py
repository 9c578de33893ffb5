"""Finds the values that must be accurate relative to their own size, however small that is.

A kernel for a sigmoid or a like curve may have a small absolute error. That is harmless in a gate, but not
where the value goes on to a logarithm, a root, a power, a divisor, a comparison or a ranking, or is an output.
"""

_MAGNIFY = """argsort equal greater greater_equal inverse less less_equal log not_equal pow reduce_argmax
    reduce_argmin reduce_log_sum rsqrt sqrt topk"""
# A small operand of these can give a result that is as small.
_CARRY = """abs add cast clip concat expand_dims gather identity max_pool maximum minimum mul real_div
    reduce_max reduce_mean reduce_min reduce_sum reshape select slice_by_index slice_by_size split squeeze stack
    tile transpose"""
MAGNIFY, CARRY = frozenset(_MAGNIFY.split()), frozenset(_CARRY.split())


def sensitive_values(body):
    """Their names."""
    names = set(body.outputs)
    for operation in reversed(list(body.walk())):
        is_sensitive = any(variable.name in names for variable in operation.outputs)
        if operation.kind in MAGNIFY or (operation.kind in CARRY and is_sensitive):
            names |= operation.names_read()
        elif operation.kind == "real_div":
            names |= {name for name in operation.arguments["y"] if isinstance(name, str)}
    return names
