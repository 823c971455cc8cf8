"""RMSNorm, alone or fused with the residual add before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


@dataclass(frozen=True)
class Norm:
    size: int
    eps: float


def rms_norm(g: Graph, x: Value, norm: Norm) -> Value:
    return g.op.SimplifiedLayerNormalization(x, g.parameter("weight", norm.size), axis=-1, epsilon=norm.eps)


def add_rms_norm(g: Graph, x: Value, residual: Value | None, norm: Norm) -> tuple[Value, Value]:
    """The norm of `x + residual`, and that sum, which is the next residual."""
    if residual is None:
        return rms_norm(g, x, norm), x
    y, total = g.contrib.SkipSimplifiedLayerNormalization(
        x, residual, g.parameter("weight", norm.size), epsilon=norm.eps, outputs=[True, False, False, True]
    )
    return y, total
