"""Multi-head latent attention: every head's key and value derive from one narrow row per token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mobius.components.cache import Cache, Heads, LatentCache
from mobius.components.dtypes import Array
from mobius.components.linear import linear
from mobius.components.norm import Norm, rms_norm
from mobius.components.tensors import Weight, stack

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

_EPS = 1e-6  # of the two low-rank norms, whatever the other norms use
_SENSITIVE = ("q_proj", "q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj")  # to quantization


@dataclass(frozen=True)
class LatentAttention:
    hidden: int
    count: int  # of heads
    query_rank: int | None
    rank: int  # of the latent row
    plain: int  # channels of a query or key head without RoPE
    rotary: int  # and with it; the keys of all heads share these
    value: int
    scale: float
    bias: bool

    @property
    def heads(self) -> Heads:
        """Decompressed, with each value head padded to the width of a key head."""
        return Heads(self.count, self.count, self.plain + self.rotary, scale=self.scale)

    @property
    def latent_heads(self) -> Heads:
        return Heads(self.count, 1, self.rank + self.rotary, scale=self.scale)

    def emit(self, g: Graph, x: Value, cache: Cache) -> Value:
        q_width = self.count * (self.plain + self.rotary)
        first = {"q_a_proj": self.query_rank} if self.query_rank else {"q_proj": q_width}
        x = linear(g, x, self.hidden, {**first, "kv_a_proj_with_mqa": self.rank + self.rotary}, self.bias, _SENSITIVE)
        q, latent, k_rotary = g.op.Split(x, [*first.values(), self.rank, self.rotary], axis=-1, outputs=3)
        if self.query_rank:
            q = rms_norm(g["q_a_layernorm"], q, Norm(self.query_rank, _EPS))
            q = linear(g, q, self.query_rank, {"q_b_proj": q_width})
        latent = rms_norm(g["kv_a_layernorm"], latent, Norm(self.rank, _EPS))
        if isinstance(cache, LatentCache):
            x = self._absorbed(g, q, latent, k_rotary, cache)
        else:
            x = self._decompressed(g, q, latent, k_rotary, cache)
        return linear(g, x, self.count * self.value, {"o_proj": self.hidden}, self.bias)

    def _absorbed(self, g: Graph, q: Value, latent: Value, k_rotary: Value, cache: LatentCache) -> Value:
        """Attend over the latent rows. The key's up-projection moves to the query, the value's to the result."""
        per_head, width = self.plain + self.value, self.rank + self.rotary
        up = g.weight("kv_b_proj.weight", self.count * per_head, self.rank)

        def up_rows(head: int, start: int, stop: int) -> Array:
            return up.read(slice(head * per_head + start, head * per_head + stop), slice(0, self.rank))

        def query_matrix(head: int) -> Array:
            """The rotary channels pass through an identity block, which saves a split and a concatenation."""
            matrix = np.zeros((self.plain + self.rotary, width), g.dtype.numpy)
            matrix[: self.plain, : self.rank] = up_rows(head, 0, self.plain)
            matrix[self.plain :, self.rank :] = np.eye(self.rotary)
            return matrix

        def value_matrix(head: int) -> Array:
            return up_rows(head, self.plain, per_head).T

        def each_head(x: Value, matrices: Value) -> Value:
            x = g.op.Transpose(g.op.Reshape(x, [0, self.count, -1]), perm=[1, 0, 2])
            return g.op.Reshape(g.op.Transpose(g.op.MatMul(x, matrices), perm=[1, 0, 2]), [0, -1])

        def store(name: str, shape: tuple[int, int], matrix: Callable[[int], Array]) -> Value:
            def lazy(head: int) -> Weight:
                return Weight(up.name, shape, up.dtype, lambda rows, columns: matrix(head)[rows, columns])

            return g.store(name, stack(self.count, lazy))

        to_latent = store("k_up.weight", (self.plain + self.rotary, width), query_matrix)
        to_value = store("v_up.weight", (self.rank, self.value), value_matrix)
        key = g.op.Concat(latent, k_rotary, axis=-1)
        return each_head(cache.attend_latent(g, each_head(q, to_latent), key, self.latent_heads, self.rank), to_value)

    def _decompressed(self, g: Graph, q: Value, latent: Value, k_rotary: Value, cache: Cache) -> Value:
        """Ordinary attention. One Gather packs Q, K and V, with each head's rotary channels first."""
        size, per_head = self.heads.size, self.plain + self.value
        kv = linear(g, latent, self.rank, {"kv_b_proj": self.count * per_head}, sensitive=_SENSITIVE)
        q_at = np.arange(self.count * size).reshape(self.count, size)
        kv_at = q_at.size + np.arange(self.count * per_head).reshape(self.count, per_head)
        k_rotary_at = np.tile(q_at.size + kv_at.size + np.arange(self.rotary), (self.count, 1))
        order = [
            np.roll(q_at, self.rotary, axis=1),
            np.hstack([k_rotary_at, kv_at[:, : self.plain]]),
            np.pad(kv_at[:, self.plain :], ((0, 0), (0, size - self.value)), "edge"),  # the padding is dropped below
        ]
        qkv = g.op.Gather(g.op.Concat(q, kv, k_rotary, axis=-1), np.ravel(order).tolist(), axis=-1)
        y = cache.attend(g, qkv, self.heads)
        return y if self.value == size else g.op.Gather(y, q_at[:, : self.value].ravel().tolist(), axis=-1)
