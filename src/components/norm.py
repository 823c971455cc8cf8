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

    def weight(self, g: Graph, dtype: DType | None = None) -> Value:
        if not self.centred:
            return g.parameter("weight", self.size)
        stored = g.weight("weight", self.size, dtype=DType.F32)
        return g.store("weight", cast(replace(stored, read=lambda *tile: stored.read(*tile) + 1), dtype or g.dtype))


def rms_norm(g: Graph, x: Value, norm: Norm) -> Value:
    if norm.centred:  # adding the one takes more digits than 16 bits have; only this op can keep them
        return g.contrib.BranchwiseRMSNorm(x, norm.weight(g, DType.F32), epsilon=norm.eps, num_branches=1)
    return g.op.SimplifiedLayerNormalization(x, norm.weight(g), axis=-1, epsilon=norm.eps)


def add_rms_norm(g: Graph, x: Value, residual: Value | None, norm: Norm) -> tuple[Value, Value]:
    """The norm of `x + residual`, and that sum, which is the next residual."""
    if residual is None:
        return rms_norm(g, x, norm), x
    y, total = g.contrib.SkipSimplifiedLayerNormalization(
        x, residual, norm.weight(g), epsilon=norm.eps, outputs=[True, False, False, True]
    )
    return y, total
