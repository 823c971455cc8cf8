"""Gated DeltaNet: linear attention, which keeps a state of fixed size in place of keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mobius.components.cache import Cache, State
from mobius.components.dtypes import DType
from mobius.components.linear import Outputs, linear, linears, parts

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

_SENSITIVE = ("in_proj_qkv", "in_proj_qkvz")  # to quantization
_WIDE = ("in_proj_a", "in_proj_b", "in_proj_ba")  # they are tiny, and an error in a decay grows with every token


@dataclass(frozen=True)
class GatedDelta:
    hidden: int
    key_heads: int  # and as many query heads
    key_size: int
    value_heads: int
    value_size: int
    kernel: int  # tokens that the convolution sees
    eps: float
    grouped: bool = False  # the checkpoint holds two projections, whose rows are grouped by key head

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def states(self, dtype: DType, drafts: int = 0) -> tuple[State, State]:
        """To undo rejected drafts, the Engine replays the updates of a step's first tokens onto the state before it."""
        heads, size = self.value_heads, self.value_size
        update = drafts * (heads + self.key_heads * self.key_size + heads * size)
        return (
            State("conv", dtype, (self.channels, self.kernel - 1), (drafts, self.channels)),
            State("recurrent", DType.F32, (heads, size, self.key_size), (update,), self.key_heads),
        )

    def emit(self, g: Graph, x: Value, cache: Cache) -> Value:
        heads, values, drafts = self.value_heads, self.value_heads * self.value_size, cache.drafts
        qkv, gate, beta, decay = linears(g, cache.pack(x), self.hidden, self._projections(), False, _SENSITIVE, _WIDE)
        conv, memory = self.states(g.dtype, drafts)
        (past_conv, past_memory), (count, active) = cache.past_states(conv, memory), cache.capture()
        qkv, *results = g.contrib.VarlenCausalConvWithState(
            *(qkv, g.parameter("conv1d.weight", self.channels, 1, self.kernel), cache.starts, None, past_conv, count),
            outputs=3 if drafts else 2,
            activation="silu",
            state_update_capacity=drafts,
        )
        cache.present_state(conv, *results)
        rates = [g.store(name, g.weight(name, heads, dtype=DType.F32)) for name in ("A_log", "dt_bias")]
        y, *results = g.contrib.GatedDeltaNet(
            *(qkv, None, None, cache.starts, decay, beta, past_memory, *rates, count, active),
            outputs=3 if drafts else 2,
            gate_activation="softplus",
            beta_activation="sigmoid",
            qk_l2_norm=1,
            state_update_capacity=drafts,
        )
        cache.present_state(memory, *results)
        weight = g.parameter("norm.weight", self.value_size)
        y = g.contrib.GatedRMSNorm(g.op.Reshape(y, [0, -1]), weight, gate, epsilon=self.eps)
        return cache.unpack(linear(g, y, values, {"out_proj": self.hidden}))

    def _projections(self) -> list[Outputs]:
        """Packed Q, K and V; the output's gate; the update rate; the decay."""
        heads, values = self.value_heads, self.value_heads * self.value_size
        if not self.grouped:
            return [{"in_proj_qkv": self.channels}, {"in_proj_z": values}, {"in_proj_b": heads}, {"in_proj_a": heads}]
        count, size = self.key_heads, self.key_size
        q, k, v, z = parts("in_proj_qkvz", count, q=size, k=size, v=values // count, z=values // count)
        return [{**q, **k, **v}, z, *parts("in_proj_ba", count, b=heads // count, a=heads // count)]
