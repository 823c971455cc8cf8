"""The gated MLP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mobius.components.linear import linear

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


@dataclass(frozen=True)
class MLP:
    hidden: int
    inner: int
    bias: bool = False
    packed: bool = False  # the checkpoint holds gate and up as one tensor

    def emit(self, g: Graph, x: Value) -> Value:
        gate_up = {"gate_up_proj": 2 * self.inner} if self.packed else {"gate_proj": self.inner, "up_proj": self.inner}
        x = g.contrib.SwiGLU(linear(g, x, self.hidden, gate_up, self.bias))
        return linear(g, x, self.inner, {"down_proj": self.hidden}, self.bias)
