"""The kinds of K/V cache. Each owns the graph's inputs and outputs, the token layout and the attention node."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mobius.components.dtypes import Array, DType
from mobius.components.rope import Rope, rope_tables
from mobius.components.tensors import computed

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Shape, Value


@dataclass(frozen=True)
class Heads:
    """What an attention node computes."""

    query: int
    key_value: int
    size: int
    window: int | None = None  # tokens seen, the current one included
    qk_norm_eps: float | None = None  # set when Q and K are normalized per head, before RoPE
    scale: float | None = None  # of the scores; 1 / sqrt(size) if unset


@dataclass(frozen=True)
class Narrowing:
    """A cache of 8-bit values. `ranges(i)`, asked only when weights are written, bounds each channel of buffer `i`."""

    dtype: DType
    ranges: Callable[[int], Array]


class Cache(ABC):
    """Hands out the runtime's buffers in its order: key 0, value 0, key 1 and so on."""

    input_ids: Value

    def __init__(self, g: Graph, rope: Rope, context_length: int) -> None:
        self._g = g
        self.dtype = g.dtype
        self._rope = rope
        self._tables = rope_tables(g, rope, context_length)
        self.buffers: list[Heads] = []

    @abstractmethod
    def attend(self, g: Graph, qkv: Value, heads: Heads) -> Value:
        """Append packed, unrotated Q, K and V to the next pair of buffers, and attend over what they hold."""

    @abstractmethod
    def wanted_rows(self, x: Value) -> Value:
        """The hidden states that the runtime wants logits for."""

    @abstractmethod
    def finish(self, logits: Value, vocabulary: int) -> None:
        """Declare the remaining outputs."""

    @abstractmethod
    def _buffer_shape(self, heads: Heads, length: str) -> Shape: ...

    @property
    def bytes_per_token(self) -> int:
        return sum(heads.key_value * heads.size for heads in self.buffers) * self.dtype.itemsize

    def _past(self, heads: Heads) -> Value:
        layer, is_value = divmod(len(self.buffers), 2)
        self.buffers.append(heads)
        name = f"past_key_values.{layer}.{'value' if is_value else 'key'}"
        return self._g.input(name, self.dtype, self._buffer_shape(heads, "past_sequence_length"))

    def _present(self, past: Value, present: Value, heads: Heads) -> None:
        name = str(past.name).replace("past_key_values", "present")
        self._g.output(name, present, self.dtype, self._buffer_shape(heads, "total_sequence_length"))

    def _attributes(self, heads: Heads) -> dict[str, Any]:
        attributes = {
            "num_heads": heads.query,
            "kv_num_heads": heads.key_value,
            "do_rotary": 1,
            "rotary_interleaved": int(self._rope.interleaved),
            "local_window_size": heads.window,
            "qk_norm_epsilon": heads.qk_norm_eps,
            "scale": heads.scale,
        }
        return {name: value for name, value in attributes.items() if value is not None}

    @staticmethod
    def _qk_norm(g: Graph, heads: Heads) -> list[Value | None]:
        return [g.parameter(f"{x}_norm.weight", heads.size) if heads.qk_norm_eps else None for x in "qk"]


class PagedCache(Cache):
    """For the Engine: the tokens of all requests lie back to back, and K and V live in pools of blocks."""

    def __init__(self, g: Graph, rope: Rope, context_length: int, narrowing: Narrowing | None = None) -> None:
        super().__init__(g, rope, context_length)
        self._narrowing, self.dtype = narrowing, narrowing.dtype if narrowing else g.dtype
        self.input_ids = g.input("input_ids", "int64", ["num_tokens"])
        self._layout = (
            g.input("cumulative_sequence_lengths", "int32", ["batch_size_plus_one"]),
            g.input("past_sequence_lengths", "int32", ["batch_size"]),
            g.input("block_table", "int32", ["batch_size", "table_columns"]),
        )
        self._metadata = g.input("attention_metadata", "int32", [3])
        self._logits_indices = g.input("logits_indices", "int32", ["num_logits"])

    def attend(self, g: Graph, qkv: Value, heads: Heads) -> Value:
        scales = [self._scales(g[name], len(self.buffers) + i, heads) for i, name in enumerate(("key", "value"))]
        keys, values = self._past(heads), self._past(heads)
        y, new_keys, new_values = g.contrib.PagedAttention(
            *(qkv, None, None, keys, values, *self._layout, *self._tables),
            *(None, None, *self._qk_norm(g, heads), *scales, self._metadata),
            outputs=3,
            **dict.fromkeys(("k_quant_type", "v_quant_type") if self._narrowing else (), "PER_CHANNEL"),
            **self._attributes(heads),
        )
        self._present(keys, new_keys, heads)
        self._present(values, new_values, heads)
        return y

    def _scales(self, g: Graph, buffer: int, heads: Heads) -> Value | None:
        if (narrowing := self._narrowing) is None:
            return None
        # FP8 keeps its precision far below its largest value of 448, so it can afford much more headroom.
        top = 127 / 1.5 if narrowing.dtype is DType.I8 else 448 / 8
        shape = heads.key_value, heads.size
        scales = computed("cache scales", shape, lambda rows: narrowing.ranges(buffer)[rows] / top, DType.F32)
        return g.store("scales", replace(scales, view=(heads.key_value, 1, heads.size)))

    def wanted_rows(self, x: Value) -> Value:
        return self._g.op.Gather(x, self._logits_indices)

    def finish(self, logits: Value, vocabulary: int) -> None:
        # The Engine reads the first dimension's name: "batch_size" would mean that logits_indices is not used.
        self._g.output("logits", logits, self._g.dtype, ["num_logits", vocabulary])

    def _buffer_shape(self, heads: Heads, length: str) -> Shape:
        return ["num_blocks", "block_size", heads.key_value, heads.size]


class LatentCache(PagedCache):
    """Pools of latent rows. The Engine always allocates key and value pools in pairs, so two layers share a pair."""

    def attend_latent(self, g: Graph, q: Value, key: Value, heads: Heads, rank: int) -> Value:
        """Append `key` to the next pool. Its first `rank` channels are also the value; RoPE turns the others."""
        pool = self._past(heads)
        y, new_pool = g.contrib.PagedAttention(
            *(q, key, None, pool, None, *self._layout, *self._tables),
            *(None, None, None, None, None, None, self._metadata),
            outputs=2,
            kv_cache_layout="LATENT",
            v_head_size=rank,
            rotary_offset=rank,
            **self._attributes(heads),
        )
        self._present(pool, new_pool, heads)
        return y

    def finish(self, logits: Value, vocabulary: int) -> None:
        if len(self.buffers) % 2:
            spare = self._past(self.buffers[-1])
            self._present(spare, self._g.op.Identity(spare), self.buffers[-1])
        super().finish(logits, vocabulary)


class DynamicCache(Cache):
    """For the Generator: a batch padded on the right, with one K and one V tensor for each layer."""

    def __init__(self, g: Graph, rope: Rope, context_length: int) -> None:
        super().__init__(g, rope, context_length)
        self.input_ids = g.input("input_ids", "int64", ["batch_size", "sequence_length"])
        mask = g.input("attention_mask", "int64", ["batch_size", "total_sequence_length"])
        last_position = g.op.Sub(g.op.ReduceSum(g.cast(mask, "int32"), [1], keepdims=0), g.constant(1, "int32"))
        self._lengths = last_position, g.cast(g.op.Gather(g.op.Shape(mask), 1), "int32")

    def attend(self, g: Graph, qkv: Value, heads: Heads) -> Value:
        keys, values = self._past(heads), self._past(heads)
        y, new_keys, new_values = g.contrib.GroupQueryAttention(
            *(qkv, None, None, keys, values, *self._lengths, *self._tables),
            *(None, None, None, None, None, *self._qk_norm(g, heads)),
            outputs=3,
            **self._attributes(heads),
        )
        self._present(keys, new_keys, heads)
        self._present(values, new_values, heads)
        return y

    def wanted_rows(self, x: Value) -> Value:
        return x

    def finish(self, logits: Value, vocabulary: int) -> None:
        self._g.output("logits", logits, self._g.dtype, ["batch_size", "sequence_length", vocabulary])

    def _buffer_shape(self, heads: Heads, length: str) -> Shape:
        return ["batch_size", heads.key_value, length, heads.size]
