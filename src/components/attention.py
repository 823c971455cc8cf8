"""Grouped-query attention: the projections around the cache's attention node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mobius.components.cache import Cache, Heads
from mobius.components.linear import Outputs, linear, linears, parts

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: Heads
    qkv_bias: bool = False
    output_bias: bool = False
    packed: bool = False  # the checkpoint holds Q, K and V as one tensor
    gated: bool = False  # q_proj follows each head with a gate for its output

    def emit(self, g: Graph, x: Value, cache: Cache) -> Value:
        size = self.heads.size
        q, kv = self.heads.query * size, self.heads.key_value * size
        query, *gate = parts("q_proj", self.heads.query, q=size, gate=size) if self.gated else [{"q_proj": q}]
        widths: Outputs = {"qkv_proj": q + 2 * kv} if self.packed else {**query, "k_proj": kv, "v_proj": kv}
        # Quantization hurts K and V most. Q joins their format, which keeps the three in one product, except in a
        # narrow model, where the 8-bit embedding has already taken the room.
        sensitive = ["qkv_proj", "k_proj", "v_proj", *(["q_proj"] if self.hidden >= 2048 else [])]
        qkv, *gates = linears(g, x, self.hidden, [widths, *gate], self.qkv_bias, sensitive)
        x = cache.attend(g, qkv, self.heads)
        if self.gated:
            x = g.op.Mul(x, g.op.Sigmoid(*gates))
        return linear(g, x, q, {"o_proj": self.hidden}, self.output_bias)
