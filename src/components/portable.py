"""Each CUDA-only op, defined once in ops that run on CPU.

A definition takes the op's own inputs and attributes, so it serves `--ep cpu` and the check of a finished CUDA package
alike. It names only the attributes that it implements: any other is a TypeError, never ignored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mobius.components.dtypes import DType

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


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
        q, k, v = _split_heads(g, qkv, [0, 0], attributes["num_heads"], attributes["kv_num_heads"], size)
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
    """Write this step's K and V into the pools, then attend one request at a time over the slots that it has filled."""
    assert do_rotary and (kv_cache_layout == "LATENT") == (value_pool is None) == (latent is not None)
    assert k_quant_type == v_quant_type == "PER_CHANNEL"
    size, pool_type = _last_dimension(key_pool), key_pool.dtype
    step = g.once("step", lambda: _locate_tokens(g, starts, past, table, key_pool))
    rotation = g.once(
        "rotation", lambda: _Rotation(g, step.positions, cos, sin, size, rotary_offset, rotary_interleaved)
    )

    def narrow(x: Value, scales: Value | None) -> Value:
        if scales is None:
            return x
        x = g.op.Div(g.cast(x, DType.F32), g.op.Transpose(scales, perm=[1, 0, 2]))
        if pool_type is not None and pool_type.is_integer():
            limits = g.constant(-127.0, DType.F32), g.constant(127.0, DType.F32)
            return g.cast(g.op.Clip(g.op.Round(x), *limits), DType.I8)
        return g.cast(g.cast(x, DType.F8), g.dtype)  # no CPU kernel scatters FP8, so such a pool is lowered wide

    def widen(body: Graph, x: Value, scales: Value | None) -> Value:
        if scales is None:
            return x
        return body.op.Mul(body.cast(x, g.dtype), body.cast(body.op.Transpose(scales, perm=[1, 0, 2]), g.dtype))

    # The runtime binds each pool's input and output to one buffer, so ScatterND writes in place.
    if latent is None:
        q, k, v = _split_heads(g, qkv, [0], num_heads, kv_num_heads, size)
        value_pool = g.op.ScatterND(value_pool, step.slots, narrow(v, v_scale))
    else:
        q, k = (g.op.Reshape(x, [0, -1, size]) for x in (qkv, latent))
    q = rotation.apply(g, _norm(g, q, q_norm, qk_norm_epsilon))
    k = rotation.apply(g, _norm(g, k, k_norm, qk_norm_epsilon))
    key_pool = g.op.ScatterND(key_pool, step.slots, narrow(k, k_scale))

    q = g.op.Mul(q, g.constant(scale or size**-0.5, g.dtype))
    q = g.op.Transpose(g.op.Reshape(q, [0, kv_num_heads, -1, size]), perm=[1, 2, 0, 3])

    def append_request(body: Graph, request: Value, done: Value) -> Value:
        op = body.op
        bounds = op.Gather(step.bounds, request)
        first, last, cached, total, page, page_end = op.Split(bounds, num_outputs=6, outputs=6)
        queries, seen = op.Range(op.Squeeze(cached), op.Squeeze(total), 1), body.constant(0)
        if local_window_size:
            seen = op.Squeeze(op.Max(op.Sub(cached, local_window_size - 1), 0))
            page = op.Add(page, seen)
        ahead = op.Sub(op.Range(seen, op.Squeeze(total), 1), op.Unsqueeze(queries, [1]))
        hidden = op.Greater(ahead, 0)
        if local_window_size:
            hidden = op.Or(hidden, op.LessOrEqual(ahead, -local_window_size))
        mask = op.Where(hidden, body.constant(float("-inf"), g.dtype), body.constant(0.0, g.dtype))

        # Only filled slots are read. The rest of a pool is uninitialized, and a stale NaN would survive any mask.
        slots = op.Slice(step.context, page, page_end, [0])
        keys = op.GatherND(key_pool, slots)
        values = op.Slice(keys, [0], [v_head_size], [2]) if value_pool is None else op.GatherND(value_pool, slots)
        keys, values = widen(body, keys, k_scale), widen(body, values, v_scale)
        keys, values = op.Transpose(keys, perm=[1, 2, 0]), op.Transpose(values, perm=[1, 0, 2])
        scores = op.MatMul(op.Slice(q, first, last, [2]), op.Unsqueeze(keys, [1]))
        y = op.MatMul(op.Softmax(op.Add(scores, mask)), op.Unsqueeze(values, [1]))
        return op.Concat(done, y, axis=2)

    y = g.fold(step.requests, g.op.Slice(q, [0, 0], [0, v_head_size or size], [2, 3]), append_request)
    y = g.op.Reshape(g.op.Transpose(y, perm=[2, 0, 1, 3]), [0, -1])
    return (y, key_pool) if value_pool is None else (y, key_pool, value_pool)


@dataclass(frozen=True)
class _Step:
    """Where this step's tokens belong. It is the same in every layer."""

    requests: Value  # their number
    positions: Value  # [tokens]
    slots: Value  # [tokens, 2]: block and offset
    context: Value  # [all tokens held, 2]: the slots of each request in turn
    bounds: Value  # [requests, 6]: each request's start and end among the tokens, the positions and `context`


def _locate_tokens(g: Graph, starts: Value, past: Value, table: Value, pool: Value) -> _Step:
    op = g.op
    starts, past, table = (g.cast(x, "int64") for x in (starts, past, table))
    first, last = op.Slice(starts, [0], [-1]), op.Slice(starts, [1], op.Shape(starts))
    total = op.Add(past, op.Sub(last, first))
    context_end = op.CumSum(total, 0)
    context_start = op.Sub(context_end, total)
    block = op.Gather(op.Shape(pool), 1)

    def unpack(ends: Value, shifts: Value) -> tuple[Value, Value]:
        """For requests that lie back to back up to `ends`: each entry's position and slot."""
        index = op.Range(0, op.Gather(ends, -1), 1)
        request = op.ReduceSum(g.cast(op.GreaterOrEqual(op.Unsqueeze(index, [1]), ends), "int64"), [1], keepdims=0)
        position = op.Sub(index, op.Gather(shifts, request))
        return position, stack(op.GatherND(table, stack(request, op.Div(position, block))), op.Mod(position, block))

    def stack(*columns: Value) -> Value:
        return op.Concat(*(op.Unsqueeze(column, [1]) for column in columns), axis=1)

    positions, slots = unpack(last, op.Sub(first, past))
    _, context = unpack(context_end, context_start)
    return _Step(op.Size(past), positions, slots, context, stack(first, last, past, total, context_start, context_end))


class _Rotation:
    """RoPE as `x * cos + partner(x) * sin`, with the tables widened to a whole head once per step."""

    def __init__(
        self, g: Graph, positions: Value, cos: Value, sin: Value, size: int, offset: int, interleaved: int
    ) -> None:
        pairs = _last_dimension(cos)
        self._partner, column, sign = list(range(size)), [pairs] * size, [0.0] * size
        for pair in range(pairs):
            a = offset + (2 * pair if interleaved else pair)
            b = a + (1 if interleaved else pairs)
            self._partner[a], self._partner[b], column[a], column[b], sign[a], sign[b] = b, a, pair, pair, -1.0, 1.0

        def widen(table: Value) -> Value:
            rows = g.op.Pad(g.op.Gather(table, positions), [0, 0, 0, 1], g.constant(1.0, g.dtype))
            return g.op.Unsqueeze(g.op.Gather(rows, column, axis=1), [1])

        self._cos, self._sin = widen(cos), g.op.Mul(widen(sin), g.constant(sign, g.dtype))

    def apply(self, g: Graph, x: Value) -> Value:
        return g.op.Add(g.op.Mul(x, self._cos), g.op.Mul(g.op.Gather(x, self._partner, axis=-1), self._sin))


def _split_heads(g: Graph, qkv: Value, leading: list[int], heads: int, kv_heads: int, size: int) -> tuple[Value, ...]:
    return g.op.Split(g.op.Reshape(qkv, [*leading, -1, size]), [heads, kv_heads, kv_heads], axis=-2, outputs=3)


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
