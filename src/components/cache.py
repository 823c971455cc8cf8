"""The kinds of cache. Each owns the graph's inputs and outputs, the token layout and the attention node."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mobius.components.dtypes import Array, DType
from mobius.components.layout import Layout, token_by_token
from mobius.components.norm import Norm
from mobius.components.quantize import FP8_MAX
from mobius.components.rope import Rope, rope_tables
from mobius.components.tensors import computed
from mobius.components.window import inside_and_past, reach

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Shape, Value


@dataclass(frozen=True)
class Heads:
    """What an attention node computes."""

    query: int
    key_value: int
    size: int
    window: int | None = None  # tokens seen, the current one included
    qk_norm: Norm | None = None  # of each head of Q and K, before RoPE
    scale: float | None = None  # of the scores; 1 / sqrt(size) if unset

    @property
    def flash_block(self) -> int:
        """The smallest block of a paged cache that FlashAttention takes."""
        return 256 if self.size <= 64 else 128 if self.size <= 128 else 64

    def window_within(self, length: int) -> int | None:
        """One that no request can outgrow would only rule out the fastest kernels."""
        return self.window if self.window and self.window < length else None


@dataclass(frozen=True)
class State:
    """What a recurrent layer keeps for each request. A step that verifies drafts also reports an `update` to it."""

    kind: str
    dtype: DType
    shape: tuple[int, ...]
    update: tuple[int, ...]
    key_heads: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Narrowing:
    """A cache of 8-bit values. `ranges(i)`, asked only when weights are written, bounds each channel of buffer `i`."""

    dtype: DType
    ranges: Callable[[int], Array]


class Cache(ABC):
    """Hands out the runtime's buffers in its order: key 0, value 0, key 1 and so on."""

    input_ids: Value
    drafts = 0  # how many tokens of a step the runtime may take back

    def __init__(self, g: Graph, rope: Rope, context_length: int) -> None:
        self._g = g
        self.dtype = g.dtype
        self._rope, self._length = rope, context_length
        self._tables = rope_tables(g, rope, context_length)
        self.buffers: list[Heads] = []
        self.states: dict[int, tuple[State, ...]] = {}  # by layer; the other layers have the buffers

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
    @abstractmethod
    def starts(self) -> Value:
        """Where each request starts among the packed tokens, and then their number."""

    def pack(self, x: Value) -> Value:
        """The tokens of all requests back to back, with no padding."""
        return x

    def unpack(self, x: Value) -> Value:
        return x

    def capture(self) -> tuple[Value | None, Value | None]:
        """For how many tokens of each request the runtime wants state updates, and whether it wants any."""
        return None, None

    def past_states(self, *states: State) -> list[Value]:
        """Begin a recurrent layer."""
        layer = self.layers
        self.states[layer] = states
        return [self._g.input(f"past.{layer}.{x.kind}", x.dtype, ["batch_size", *x.shape]) for x in states]

    def present_state(self, state: State, present: Value, update: Value | None = None) -> None:
        name = f"{self.layers - 1}.{state.kind}"
        self._g.output(f"present.{name}", present, state.dtype, ["batch_size", *state.shape])
        if update is not None:
            self._g.output(f"update.{name}", update, state.dtype, ["batch_size", *state.update])

    @property
    def layers(self) -> int:
        """So far: those with a pair of buffers, and those with states."""
        return len(self.buffers) // 2 + len(self.states)

    @property
    def bytes_per_token(self) -> int:
        return sum(heads.key_value * heads.size for heads in self.buffers) * self.dtype.itemsize

    def _past(self, heads: Heads) -> Value:
        name = f"past_key_values.{self.layers}.{'value' if len(self.buffers) % 2 else 'key'}"
        self.buffers.append(heads)
        return self._g.input(name, self.dtype, self._buffer_shape(heads, "past_sequence_length"))

    def _present(self, past: Value, present: Value, heads: Heads) -> None:
        name = str(past.name).replace("past_key_values", "present")
        self._g.output(name, present, self.dtype, self._buffer_shape(heads, "total_sequence_length"))

    def window(self, heads: Heads) -> int | None:
        return heads.window_within(self._length)

    def _attributes(self, heads: Heads) -> dict[str, Any]:
        attributes = {
            "num_heads": heads.query,
            "kv_num_heads": heads.key_value,
            "do_rotary": 1,
            "rotary_interleaved": int(self._rope.interleaved),
            "local_window_size": self.window(heads),
            "qk_norm_epsilon": heads.qk_norm and heads.qk_norm.eps,
            "scale": heads.scale,
        }
        return {name: value for name, value in attributes.items() if value is not None}

    @staticmethod
    def _qk_norm(g: Graph, heads: Heads) -> list[Value | None]:
        return [heads.qk_norm.weight(g[f"{x}_norm"]) if heads.qk_norm else None for x in "qk"]


class PagedCache(Cache):
    """For the Engine: the tokens of all requests lie back to back, and K and V live in pools of blocks."""

    drafts = 7  # the most that the Engine verifies

    def __init__(self, g: Graph, rope: Rope, length: int, block_size: int, narrowing: Narrowing | None = None) -> None:
        super().__init__(g, rope, length)
        self._block_size = block_size  # only for speed: the graph is right at any
        self._narrowing, self.dtype = narrowing, narrowing.dtype if narrowing else g.dtype
        self.input_ids = g.input("input_ids", "int64", ["num_tokens"])
        self._layout = Layout(
            g.input("cumulative_sequence_lengths", "int32", ["batch_size_plus_one"]),
            g.input("past_sequence_lengths", "int32", ["batch_size"]),
            g.input("block_table", "int32", ["batch_size", "table_columns"]),
            g.input("attention_metadata", "int32", [3]),
        )
        self._logits_indices = g.input("logits_indices", "int32", ["num_logits"])

    def attend(self, g: Graph, qkv: Value, heads: Heads) -> Value:
        scales = [self._scales(g[name], len(self.buffers) + i, heads) for i, name in enumerate(("key", "value"))]
        keys, values, norms = self._past(heads), self._past(heads), self._qk_norm(g, heads)

        def node(qkv: Value, heads: Heads, outputs: int) -> Any:
            """It writes to the pools in place, whether or not they are among its outputs."""
            *places, metadata = self._layout_for(heads)
            return g.contrib.PagedAttention(
                *(qkv, None, None, keys, values, *places, *self._tables, None, None, *norms, *scales, metadata),
                outputs=outputs,
                **dict.fromkeys(("k_quant_type", "v_quant_type") if self._narrowing else (), "PER_CHANNEL"),
                **self._attributes(heads),
            )

        y: Value
        window = self.window(heads)
        if window and g.cuda and not self._narrowing and reach(window, self._block_size):
            width = (heads.query + 2 * heads.key_value) * heads.size
            inside, past = inside_and_past(g, qkv, width, self._layout.metadata, window)
            y, new_keys, new_values = node(past, heads, 3)
            y = g.op.Concat(node(inside, replace(heads, window=None), 1), y, axis=0)
        else:
            y, new_keys, new_values = node(qkv, heads, 3)
        self._present(keys, new_keys, heads)
        self._present(values, new_values, heads)
        return y

    def _layout_for(self, heads: Heads) -> Layout:
        """Token by token, each draft reads the context again, for each head: so only a few of them gain by it."""
        g, most = self._g, min(320 // heads.query, 128 // heads.key_value)
        if not g.cuda or self.window(heads):  # no fast kernel spreads a window
            return self._layout
        return g.once(("layout", most), lambda: token_by_token(g, self._layout, self.input_ids, self.drafts + 1, most))

    def _scales(self, g: Graph, buffer: int, heads: Heads) -> Value | None:
        if (narrowing := self._narrowing) is None:
            return None
        # FP8 keeps its precision far below its largest value, so it can afford much more headroom.
        top = 127 / 1.5 if narrowing.dtype is DType.I8 else FP8_MAX / 8
        shape = heads.key_value, heads.size
        scales = computed("cache scales", shape, lambda rows: narrowing.ranges(buffer)[rows] / top, DType.F32)
        return g.store("scales", replace(scales, view=(heads.key_value, 1, heads.size)))

    @property
    def starts(self) -> Value:
        return self._layout.starts

    def capture(self) -> tuple[Value, Value]:
        g = self._g
        return g.once(
            "capture",
            lambda: (g.input("capture_count", "int32", ["batch_size"]), g.input("capture_active", "int32", [1])),
        )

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
        pool, (*places, metadata) = self._past(heads), self._layout
        y, new_pool = g.contrib.PagedAttention(
            *(q, key, None, pool, None, *places, *self._tables),
            *(None, None, None, None, None, None, metadata),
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
        self._mask = mask = g.input("attention_mask", "int64", ["batch_size", "total_sequence_length"])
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

    @cached_property
    def _packing(self) -> tuple[Value, Value, Value]:
        """The starts; each packed token's place in the batch; and the packed token that stands for each place.

        A recurrent state must never see padding. That follows a prompt, and a step of one token has none.
        """
        g, op = self._g, self._g.op
        width = op.Shape(self.input_ids, start=1)
        counts = op.ReduceSum(op.Slice(self._mask, op.Neg(width), op.Shape(self._mask, start=1), [1]), [1])
        counts = op.Max(g.cast(counts, "int32"), g.constant(1, "int32"))
        real = op.Less(g.cast(op.Range(0, op.Squeeze(width), 1), "int32"), counts)
        flat = g.cast(op.Reshape(real, [-1]), "int32")
        sources = op.Reshape(op.Sub(op.CumSum(flat, 0), g.constant(1, "int32")), op.Shape(self.input_ids))
        starts = op.Concat(g.constant([0], "int32"), op.CumSum(op.Reshape(counts, [-1]), 0), axis=0)
        return starts, op.Reshape(op.NonZero(flat), [-1]), sources

    @property
    def starts(self) -> Value:
        return self._packing[0]

    def pack(self, x: Value) -> Value:
        return self._g.op.Gather(self._g.op.Flatten(x, axis=2), self._packing[1])

    def unpack(self, x: Value) -> Value:
        return self._g.op.Gather(x, self._packing[2])

    def wanted_rows(self, x: Value) -> Value:
        return x

    def finish(self, logits: Value, vocabulary: int) -> None:
        self._g.output("logits", logits, self._g.dtype, ["batch_size", "sequence_length", vocabulary])

    def _buffer_shape(self, heads: Heads, length: str) -> Shape:
        return ["batch_size", heads.key_value, length, heads.size]
