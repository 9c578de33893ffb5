"""Of a cache that comes in as an input, only the rows up to the last visible one are read."""

import numpy as np
import pytest

from tests.sketches import Sketch

HEADS, ROWS, WIDTH, PLACES = 2, 128, 4, (0, 9, 127)


def decoder(depth):
    """Two layers, whose caches share an input."""
    g, rows = Sketch(), np.arange(ROWS)
    x, caches = g.given(g.weights(1, HEADS, 1, WIDTH)), g.given(g.weights(4, HEADS, ROWS, WIDTH))
    chosen = g.given(*((rows == place).astype(float)[:, None] for place in PLACES))
    mask = g.given(*(np.where(rows > place, depth, 0.0)[None] for place in PLACES))
    parts = iter(g.split(caches, num_splits=4, axis=0))
    for _ in range(2):
        key, value = (next(parts) * (1.0 - chosen) + g.dense(x, WIDTH) * chosen for _ in range(2))
        x = x + g.scaled_dot_product_attention(query=g.dense(x, WIDTH), key=key, value=value, attn_mask=mask)
    return g, x


@pytest.mark.parametrize(("depth", "rows_read"), [(-np.inf, 10), (-3.0, ROWS), (-1e4, ROWS)])
def test_only_a_mask_that_no_key_can_outweigh_spares_rows(depth, rows_read):
    g, y = decoder(depth)
    converted = g.checked(y)
    graph = converted.model.graph
    softmaxes = [node.output[0] for node in graph.node if node.op_type == "Softmax"]
    for name in softmaxes:
        graph.output.add(name=name)
    converted._session = None
    weights = converted.session.run(softmaxes, {feed.variable.name: feed.arrays[1] for feed in g.feeds})
    assert [each.shape[-1] for each in weights] == [rows_read] * 2
