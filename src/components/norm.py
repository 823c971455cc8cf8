"""RMSNorm, alone or fused with the residual add before it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mobius.components.dtypes import DType
from mobius.components.tensors import cast

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


@dataclass(frozen=True)
class Norm:
    size: int
    eps: float
    centred: bool = False  # the checkpoint holds each weight less one

    def weight(self, g: Graph) -> Value:
        if not self.centred:
            return g.parameter("weight", self.size)
        stored = g.weight("weight", self.size, dtype=DType.F32)
        return g.store("weight", cast(replace(stored, read=lambda *tile: stored.read(*tile) + 1), g.dtype))


def rms_norm(g: Graph, x: Value, norm: Norm) -> Value:
    return g.op.SimplifiedLayerNormalization(x, norm.weight(g), axis=-1, epsilon=norm.eps)


def add_rms_norm(g: Graph, x: Value, residual: Value | None, norm: Norm) -> tuple[Value, Value]:
    """The norm of `x + residual`, and that sum, which is the next residual."""
    if residual is None:
        return rms_norm(g, x, norm), x
    y, total = g.contrib.SkipSimplifiedLayerNormalization(
        x, residual, norm.weight(g), epsilon=norm.eps, outputs=[True, False, False, True]
    )
    return y, total
