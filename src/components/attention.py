"""Grouped-query attention: the projections around the cache's attention node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mobius.components.cache import Cache, Heads
from mobius.components.linear import linear

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: Heads
    qkv_bias: bool = False
    output_bias: bool = False
    packed: bool = False  # the checkpoint holds Q, K and V as one tensor

    def emit(self, g: Graph, x: Value, cache: Cache) -> Value:
        q, kv = self.heads.query * self.heads.size, self.heads.key_value * self.heads.size
        widths = {"qkv_proj": q + 2 * kv} if self.packed else {"q_proj": q, "k_proj": kv, "v_proj": kv}
        # Quantization hurts K and V most. Q joins their format, which keeps the three in one product, except in a
        # narrow model, where the 8-bit embedding has already taken the room.
        sensitive = widths.keys() - ({"q_proj"} if self.hidden < 2048 else set())
        x = cache.attend(g, linear(g, x, self.hidden, widths, self.qkv_bias, sensitive), self.heads)
        return linear(g, x, q, {"o_proj": self.hidden}, self.output_bias)
