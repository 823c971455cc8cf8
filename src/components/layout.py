"""Where a paged step's tokens belong, and a view of that in which drafts reach CUDA's decode kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


class Layout(NamedTuple):
    starts: Value  # of each request among the step's tokens, and then their number
    past: Value  # each request's cached tokens
    table: Value  # each request's blocks
    metadata: Value  # on the host: the most new tokens of a request, and two bounds on the longest context


def token_by_token(g: Graph, layout: Layout, input_ids: Value, longest: int, most: int) -> Layout:
    """A step of up to `most` tokens, the same number (up to `longest`) for each request, as one request for each token.

    Only the kernels for one token a request spread a long context over the GPU. The result is the same, since the op
    writes all of a step's K and V before it attends. Any other step keeps its layout.
    """
    op, (zero, one) = g.op, (g.constant([x], "int32") for x in (0, 1))
    # ONNX Runtime keeps a node on the host only if it descends from a Shape, as all of these do.
    sizes = (g.cast(op.Shape(x), "int32") for x in (layout.past, input_ids))
    new, bounds, requests, tokens = op.Split(op.Concat(layout.metadata, *sizes, axis=0), [1, 2, 1, 1], outputs=4)
    small = op.And(op.Less(new, g.constant(longest + 1, "int32")), op.Less(tokens, g.constant(most + 1, "int32")))
    parts = op.Where(op.And(small, op.Equal(op.Mul(new, requests), tokens)), new, one)
    offsets = op.Slice(g.constant(range(longest), "int32"), zero, parts)

    def spread(x: Value) -> Value:
        return op.Reshape(op.Add(op.Unsqueeze(x, [1]), offsets), [-1])

    tables = op.Expand(op.Unsqueeze(layout.table, [1]), op.Concat(g.cast(parts, "int64"), [1], axis=0))
    return Layout(
        starts=op.Slice(spread(layout.starts), zero, op.Add(op.Mul(parts, requests), one)),
        past=spread(layout.past),
        table=op.Flatten(tables, axis=2),
        metadata=op.Concat(op.Div(new, parts), bounds, axis=0),
    )
