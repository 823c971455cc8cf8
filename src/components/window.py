"""A sliding window on CUDA, which no fast decode kernel for a 16-bit cache takes.

Steps that the window cannot touch go to a second attention node, without it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


def reach(window: int, block_size: int) -> int:
    """The longest context at which a decode step is known to lie inside: the Engine's bound is 8, 16, 32... blocks."""
    return 1 << window.bit_length() - 1 if window >= 8 * block_size else 0


def inside_and_past(g: Graph, qkv: Value, width: int, metadata: Value, window: int) -> tuple[Value, Value]:
    """All of the step's rows and none, if no context can pass the window; or else none and all.

    Attention over no rows does nothing. The bound holds for every replay of a captured step, so the choice does too.
    """
    op, zero = g.op, g.constant([0], "int32")

    def cuts() -> tuple[Value, Value]:
        rows = g.cast(op.Shape(qkv, end=1), "int32")  # what descends from a Shape stays on the host
        _, bound, _, rows = op.Split(op.Concat(metadata, rows, axis=0), [1, 1, 1, 1], outputs=4)
        inside = op.And(op.Less(zero, bound), op.Less(bound, g.constant(window + 1, "int32")))  # 0 is "unknown"
        return op.Where(inside, rows, zero), rows

    cut, end = g.once(("window", window), cuts)
    inside, past = op.Slice(qkv, zero, cut), op.Slice(qkv, cut, end)
    return g.declare(inside, g.dtype, [None, width]), g.declare(past, g.dtype, [None, width])
