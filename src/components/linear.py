"""Projections, the embedding and the head."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mobius.components.tensors import Weight, concatenate, transpose

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


def linear(g: Graph, x: Value, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Value:
    """The checkpoint's projections named in `outputs`, side by side, as one matrix product."""
    packed = g["+".join(outputs)]
    y = project(packed, x, concatenate([g[name].weight("weight", width, inputs) for name, width in outputs.items()]))
    if bias:
        biases = concatenate([g[name].weight("bias", width) for name, width in outputs.items()])
        y = packed.op.Add(y, packed.store("bias", biases))
    return y


def project(g: Graph, x: Value, weight: Weight) -> Value:
    """`x` times an `[out, in]` weight. It is stored `[in, out]`, because MatMul is faster than a transposing Gemm."""
    return g.op.MatMul(x, g.store("weight", transpose(weight)))


class Vocabulary:
    """The embedding and the head. `tied` names the tensor that serves as both, which is then stored once."""

    def __init__(self, g: Graph, size: int, hidden: int, tied: str | None) -> None:
        self._g, self._size, self._hidden = g, size, hidden
        self._shared = g.store("lm_head.weight", transpose(g.weight(tied, size, hidden))) if tied else None

    def embed(self, ids: Value) -> Value:
        g = self._g["embed_tokens"]
        if self._shared is None:
            return g.op.Gather(g.parameter("weight", self._size, self._hidden), ids)
        assert ids.shape is not None
        return g.op.Transpose(g.op.Gather(self._shared, ids, axis=1), perm=[*range(1, len(ids.shape) + 1), 0])

    def logits(self, x: Value) -> Value:
        if self._shared is None:
            return linear(self._g, x, self._hidden, {"lm_head": self._size})
        return self._g["lm_head"].op.MatMul(x, self._shared)
