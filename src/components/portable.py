"""Each op whose CPU kernel is missing or incomplete, defined once in ops that run on CPU.

A definition takes the op's own inputs and attributes, so it serves `--ep cpu` and the check of a finished CUDA package
alike. It names only the attributes that it implements: any other is a TypeError, never ignored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from mobius.components.dtypes import DType

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Ops, Value

_BATCH_VALUES = 1 << 20  # requests share a batch until its copy of a pool is this large, and outgrows the CPU's cache


def swiglu(g: Graph, gate_up: Value) -> Value:
    gate, up = g.op.Split(gate_up, axis=-1, num_outputs=2, outputs=2)
    return g.op.Mul(g.op.Mul(gate, g.op.Sigmoid(gate)), up)


def fp8_matmul(g: Graph, x: Value, codes: Value, scales: Value, *, block_size: int) -> Value:
    scales = g.op.Gather(scales, [i // block_size for i in range(_last_dimension(codes))], axis=1)
    return g.op.MatMul(x, g.op.Transpose(g.op.Mul(g.cast(codes, g.dtype), scales)))


def quantized_experts(g: Graph, x: Value, logits: Value, *inputs: Value | None, **attributes: Any) -> Any:
    """The CPU kernel always renormalizes, unless it is handed the mixing weights."""
    if not attributes["normalize_routing_weights"]:
        inputs = (*inputs, *[None] * (12 - len(inputs)), g.op.Softmax(logits))
    return g.emit("com.microsoft", "QMoE", x, logits, *inputs, **attributes)


def group_query_attention(g: Graph, qkv: Value, *inputs: Value | None, **attributes: Any) -> Any:
    """The CPU kernel lacks only the Q/K norm, so that comes before it."""
    others, norms = inputs[:13], [weight for weight in inputs[13:] if weight is not None]
    if norms:
        eps, size = attributes.pop("qk_norm_epsilon"), _last_dimension(norms[0])
        q, k, v = _split_heads(g, qkv, [0, 0, -1, size], attributes["num_heads"], attributes["kv_num_heads"])
        qkv = g.op.Concat(_norm(g, q, norms[0], eps), _norm(g, k, norms[1], eps), v, axis=-2)
        qkv = g.op.Reshape(qkv, [0, 0, -1])
    return g.emit("com.microsoft", "GroupQueryAttention", qkv, *others, outputs=3, **attributes)


def paged_attention(
    g: Graph,
    qkv: Value,
    latent: Value | None,
    _value: None,
    key_pool: Value,
    value_pool: Value | None,
    starts: Value,
    past: Value,
    table: Value,
    cos: Value,
    sin: Value,
    _slot_mapping: None,
    _head_sink: None,
    q_norm: Value | None,
    k_norm: Value | None,
    k_scale: Value | None,
    v_scale: Value | None,
    _metadata: Value,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int,
    rotary_interleaved: int,
    local_window_size: int | None = None,
    qk_norm_epsilon: float = 1e-6,
    scale: float | None = None,
    kv_cache_layout: str = "SEPARATE",
    v_head_size: int | None = None,
    rotary_offset: int = 0,
    k_quant_type: str = "PER_CHANNEL",
    v_quant_type: str = "PER_CHANNEL",
) -> tuple[Value, ...]:
    """Write this step's K and V into the pools, then attend over the filled slots, a batch of requests at a time."""
    assert do_rotary and (kv_cache_layout == "LATENT") == (value_pool is None) == (latent is not None)
    assert k_quant_type == v_quant_type == "PER_CHANNEL"
    op, size, pool_type = g.op, _last_dimension(key_pool), key_pool.dtype
    group, scale = num_heads // kv_num_heads, scale or size**-0.5
    step = g.once(("step", starts), lambda: _Step(g, starts, past, table, key_pool))
    form = group, kv_num_heads, size, local_window_size
    count, *batches = g.once(("batches", starts, form), lambda: _plan_batches(g, step, *form))

    def rotate(x: Value, heads: int) -> Value:
        kept, x = op.Split(x, [rotary_offset, size - rotary_offset], axis=3, outputs=2) if rotary_offset else (None, x)
        how = {"num_heads": heads, "rotary_embedding_dim": 2 * _last_dimension(cos), "interleaved": rotary_interleaved}
        x = g.contrib.RotaryEmbedding(x, step.positions, cos, sin, **how)
        return x if kept is None else op.Concat(kept, x, axis=3)

    def write(pool: Value, x: Value, scales: Value | None) -> Value:
        """The runtime binds each pool's input and output to one buffer, so this writes in place."""
        if scales is not None:
            x = op.Div(g.cast(x, DType.F32), scales)
            if pool_type == ir.DataType.INT8:
                x = g.cast(op.Clip(op.Round(x), g.constant(-127.0, DType.F32), g.constant(127.0, DType.F32)), DType.I8)
            else:
                x = g.cast(g.cast(x, DType.F8), g.dtype)  # no CPU kernel scatters FP8, so such a pool is lowered wide
        return op.ScatterND(pool, step.slots, op.Squeeze(x, [2]))

    def read(body: Graph, rows: Value, context: Value) -> Value:
        """Attention is in f32. Left to widen f16 itself, ONNX Runtime would cast the whole pool, in every step."""
        x = body.op.Gather(rows, context)
        if pool_type == ir.DataType.INT8:  # faster than a Cast
            return body.op.DequantizeLinear(x, g.constant(1.0, DType.F32))
        return body.cast(x, DType.F32)

    def scaled(x: Value, scales: Value | None) -> Value:
        """A channel's scale applies to this step's queries or results, which are far fewer than the pool's rows."""
        return x if scales is None else op.Mul(op.Reshape(x, [-1, kv_num_heads, group, size]), scales)

    if value_pool is not None:
        q, k, v = _split_heads(g, qkv, [0, -1, 1, size], num_heads, kv_num_heads)
        value_pool = write(value_pool, v, v_scale)
    else:
        q, k = (op.Reshape(x, [0, -1, 1, size]) for x in (qkv, latent))
    q = rotate(_norm(g, q, q_norm, qk_norm_epsilon), num_heads)
    key_pool = write(key_pool, rotate(_norm(g, k, k_norm, qk_norm_epsilon), kv_num_heads), k_scale)
    key_rows, value_rows = op.Reshape(key_pool, [-1, size]), value_pool and op.Reshape(value_pool, [-1, size])

    def attend(body: Graph, batch: Value, rows: Value) -> Value:
        """Replace one batch's queries among `rows` by their results."""
        op = body.op
        queries, context, mask = (op.SequenceAt(x, batch) for x in batches)
        keys = read(body, key_rows, context)
        values = keys if value_rows is None else read(body, value_rows, context)
        q, mask = op.Reshape(op.GatherND(rows, queries), [0, 0, -1]), op.Tile(mask, [1, 1, group, 1])
        y = body.contrib.MultiHeadAttention(q, keys, values, None, None, mask, num_heads=kv_num_heads, scale=scale)
        return op.ScatterND(rows, queries, op.Reshape(y, [0, 0, -1, size]))

    y = g.fold(count, op.Reshape(scaled(g.cast(q, DType.F32), k_scale), [-1, size]), attend)
    y = g.cast(scaled(y, v_scale), g.dtype)
    y = op.Reshape(op.Slice(y, [0], [v_head_size], [-1]) if v_head_size else y, [-1, num_heads * (v_head_size or size)])
    return (y, key_pool) if value_pool is None else (y, key_pool, value_pool)


class _Step:
    """Where this step's tokens belong. It is the same in every layer."""

    def __init__(self, g: Graph, starts: Value, past: Value, table: Value, pool: Value) -> None:
        op = g.op
        starts, self.past, self._table = (g.cast(x, "int64") for x in (starts, past, table))
        self.first, last = op.Slice(starts, [0], [-1]), op.Slice(starts, [1], op.Shape(starts))
        self.new, self.block_size = op.Sub(last, self.first), op.Gather(op.Shape(pool), 1)
        token = op.Unsqueeze(op.Range(0, op.Gather(last, -1), 1), [1])
        request = op.ReduceSum(g.cast(op.GreaterOrEqual(token, last), "int64"), [1])
        self.positions = op.Add(token, op.Gather(op.Sub(self.past, self.first), request))  # [tokens, 1]
        self.slots = op.Concat(*self.locate(op, request, self.positions), axis=1)

    def locate(self, op: Ops, requests: Value, positions: Value) -> tuple[Value, Value]:
        """The block and the offset of `[n, t]` positions in `[n, 1]` requests."""
        blocks = op.GatherElements(op.GatherND(self._table, requests), op.Div(positions, self.block_size), axis=1)
        return blocks, op.Mod(positions, self.block_size)


def _plan_batches(g: Graph, step: _Step, group: int, kv_heads: int, size: int, window: int | None) -> list[Value]:
    """Batch the requests that have as many new tokens and, to within about a quarter, as long a context.

    Returns the number of batches and three sequences, with an entry for each: its rows of Q, its rows of a pool, and
    its mask. The `group` of heads that share a KV head count as further queries, so that K and V are read once.
    """
    op, heads, total = g.op, group * kv_heads, g.op.Add(step.past, step.new)
    oldest = op.Max(op.Sub(step.past, window - 1), 0) if window else op.Mul(total, 0)
    length = op.Sub(total, oldest)
    magnitude = g.cast(op.Mul(op.Log(g.cast(op.Add(length, 64), DType.F32)), g.constant(4.0, DType.F32)), "int64")
    traits = step.new, magnitude, op.Div(op.CumSum(op.Mul(length, kv_heads * size), 0), _BATCH_VALUES)
    table = op.Concat(*(op.Unsqueeze(x, [1]) for x in traits), axis=1)
    _, leaders, batch_of = g.emit("", "Unique", table, axis=0, outputs=3)

    def span(op: Ops, requests: Value, start: Value, number: Value) -> Value:
        """A row that counts up from each request's `start`, as long as the largest `number`."""
        return op.Add(op.Gather(start, requests), op.Range(0, op.ReduceMax(op.Gather(number, requests), keepdims=0), 1))

    def queries(op: Ops, requests: Value) -> Value:
        tokens = op.Unsqueeze(span(op, requests, step.first, step.new), [1, 3])
        rows = op.Add(op.Mul(tokens, heads), [[list(range(head, heads, group))] for head in range(group)])
        return op.Reshape(rows, [0, -1, kv_heads, 1])

    def context(op: Ops, requests: Value) -> Value:
        """Padding repeats the last filled slot: the rest of a pool is uninitialized, and a NaN survives any mask."""
        positions = op.Min(span(op, requests, oldest, length), op.Sub(op.Gather(total, requests), 1))
        blocks, offsets = step.locate(op, requests, positions)
        slots = op.Unsqueeze(op.Add(op.Mul(blocks, step.block_size), offsets), [1])
        return op.Add(op.Mul(slots, kv_heads), [[head] for head in range(kv_heads)])

    def mask(op: Ops, requests: Value) -> Value:
        own = op.Unsqueeze(span(op, requests, step.past, step.new), [1, 3])
        seen = op.Unsqueeze(span(op, requests, oldest, length), [1, 2])
        hidden = op.Or(op.Greater(seen, own), op.LessOrEqual(seen, op.Sub(own, window) if window else -1))
        return op.Where(hidden, g.constant(float("-inf"), DType.F32), g.constant(0.0, DType.F32))

    def collect(make: Callable[[Ops, Value], Value], dtype: ir.DataType = ir.DataType.INT64) -> Value:
        def append(body: Graph, batch: Value, done: Value) -> Value:
            done.type = ir.SequenceType(ir.TensorType(dtype))
            requests = body.op.Transpose(body.op.NonZero(body.op.Equal(batch_of, batch)))
            return body.op.SequenceInsert(done, make(body.op, requests))

        return g.fold(op.Size(leaders), op.SequenceEmpty(dtype=dtype), append)

    return [op.Size(leaders), collect(queries), collect(context), collect(mask, ir.DataType.FLOAT)]


def _split_heads(g: Graph, qkv: Value, shape: list[int], heads: int, kv_heads: int) -> tuple[Value, ...]:
    return g.op.Split(g.op.Reshape(qkv, shape), [heads, kv_heads, kv_heads], axis=shape.index(-1), outputs=3)


def _norm(g: Graph, x: Value, weight: Value | None, eps: float) -> Value:
    return x if weight is None else g.op.SimplifiedLayerNormalization(x, weight, axis=-1, epsilon=eps)


def _last_dimension(value: Value) -> int:
    size = value.shape[-1] if value.shape else None
    assert isinstance(size, int)
    return size


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "GroupQueryAttention": group_query_attention,
    "MatMulBlockQuantizedFp8Weight": fp8_matmul,
    "PagedAttention": paged_attention,
    "QMoE": quantized_experts,
    "SwiGLU": swiglu,
}
