"""What a paged package takes on a GPU under its heaviest load, and the largest cache that a budget leaves room for.

Weights are allocated exactly. Everything else comes from two of ONNX Runtime's arenas, which grow in steps and never
shrink: the session's holds the activations, and GenAI's holds the pools, the logits and the samplers.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mobius.components.cache import Cache
from mobius.components.errors import Problem, Refused
from mobius.components.mla import LatentAttention
from mobius.components.moe import Experts
from mobius.components.recurrent import GatedDelta
from mobius.tasks.config import DecoderConfig, Layer
from mobius.tasks.task import Target

MIB, GIB = 1 << 20, 1 << 30
SCHEDULED_TOKENS = 4096  # in one step
CONTEXT_BYTES = 800 * MIB  # CUDA, cuBLAS and cuDNN
CAPTURE_BYTES_PER_LAYER = 4 * MIB  # of all 64 captured graphs
SAMPLER_BYTES = 36  # for each token of the vocabulary
STATE_COPIES = 5  # of a recurrent state, for each slot of the batch: two in use, two staged, one in the prefix cache
STATE_BUDGET = 2 * GIB


@dataclass(frozen=True)
class Fit:
    """Sizes in bytes. `requests` says how many requests of a length the cache holds at once."""

    budget: int
    total: int
    weights: int
    working: int
    cache: int
    cache_tokens: int
    requests: dict[int, int]


def default_batch(target: Target, config: DecoderConfig) -> int:
    """The target's, halved down to 8 while the recurrent states, which every slot reserves, pass their budget."""
    batch = target.max_batch_size
    while batch > 8 and batch * STATE_COPIES * config.state_bytes(target.dtype) > STATE_BUDGET:
        batch //= 2
    return batch


def fit(budget: int, weights: Sequence[int], config: DecoderConfig, target: Target, cache: Cache) -> Fit:
    """Raises `Refused`, with the options that would fit, if one request of full length does not."""
    stored = sum(-(-size // (2 * MIB)) * 2 * MIB if size > MIB else size for size in weights)
    fixed = stored + CONTEXT_BYTES + CAPTURE_BYTES_PER_LAYER * len(config.layers) + _session_arena(config, target)
    block_bytes = target.block_size * cache.bytes_per_token

    def total(blocks: int, target: Target = target) -> int:
        pools = [blocks * block_bytes // len(cache.buffers)] * len(cache.buffers)
        return fixed + _arena([*pools, *_engine_buffers(config.vocabulary, target)])

    def most_blocks(limit: int, target: Target = target) -> int:
        """Where the next block would cost another step of the arena, so no step is paid for and left empty."""
        return bisect_right(range(1, max(limit // block_bytes, 1) + 1), limit, key=lambda blocks: total(blocks, target))

    def blocks_for(tokens: int) -> int:
        return -(-tokens // target.block_size)

    needed = blocks_for(target.context_length)
    blocks = most_blocks(min(budget, total(needed * target.max_batch_size)))
    if blocks < needed:
        fixes = [f"--gpu-memory {math.ceil(total(needed) / 1e8) / 10:g}GB or more"]
        for batch in sorted({target.max_batch_size, min(target.max_batch_size, 8)}):
            if tokens := min(most_blocks(budget, replace(target, max_batch_size=batch)), needed) * target.block_size:
                length = f"--context-length {min(tokens, target.context_length)}"
                fixes.insert(0, length + (f" --max-batch-size {batch}" if batch != target.max_batch_size else ""))
        cause = (
            f"One request of {target.context_length:,} tokens does not fit in {budget / 1e9:.1f} GB: the weights take "
            f"{stored / 1e9:.1f} GB, its cache {needed * block_bytes / 1e9:.1f} GB, and the runtime the rest."
        )
        raise Refused(Problem(cause, f"Pass {', or '.join(fixes)}."))
    lengths = sorted({min(length, target.context_length) for length in (2048, 8192, target.context_length)})
    return Fit(
        budget=budget,
        total=total(blocks),
        weights=stored,
        working=total(blocks) - stored - blocks * block_bytes,
        cache=blocks * block_bytes,
        cache_tokens=blocks * target.block_size,
        requests={length: min(blocks // blocks_for(length), target.max_batch_size) for length in lengths},
    )


def _arena(allocations: Sequence[int]) -> int:
    """The memory that a new arena takes from the device to serve these, none of which is freed."""
    taken, step, gaps = 0, MIB, [0]
    for size in allocations:
        gap = min((gap for gap in gaps if gap >= size), default=0)
        if gap:
            gaps.remove(gap)
        else:
            gap = max(step, _power_of_two(size))
            taken, step = taken + gap, gap if gap > step else min(2 * step, GIB)
        if gap - size >= min(size, 128 * MIB):  # a smaller remainder is not split off
            gaps.append(gap - size)
    return taken


def _engine_buffers(vocabulary: int, target: Target) -> Iterator[int]:
    batch = target.max_batch_size
    yield batch * 8 * vocabulary * 2  # logits of the captured graphs, with room for seven drafts
    yield batch * vocabulary * 10  # one step's logits, widened and packed
    yield from [SAMPLER_BYTES * vocabulary + 8 * target.context_length] * batch
    # The batched sampler doubles as batches grow, and each outgrown one leaves a hole.
    yield from (SAMPLER_BYTES * vocabulary * min(1 << n, batch) for n in range(2, max(batch - 1, 3).bit_length() + 1))


def _session_arena(config: DecoderConfig, target: Target) -> int:
    """It doubles until its last step holds a full batch's activations in one piece."""
    return 2 * _power_of_two(max(_activations(layer, config.norm.size, target) for layer in set(config.layers)))


def _activations(layer: Layer, hidden: int, target: Target) -> int:
    attention, mlp = layer.attention, layer.mlp
    assert not isinstance(attention, GatedDelta)  # preflight refuses a budget for those
    heads = attention.heads
    width = 4 * hidden + 2 * (heads.query + heads.key_value) * heads.size
    if isinstance(attention, LatentAttention):
        width += 4 * heads.query * (attention.latent_heads if target.absorbed else heads).size
    if not isinstance(mlp, Experts):
        widened = 4 * mlp.inner * hidden if target.quantize else 0  # a large step may widen a whole matrix first
        return 2 * SCHEDULED_TOKENS * (width + 3 * mlp.inner) + widened
    # The MoE kernel's workspace has room for one layer's gate and up weights, on which it times its variants.
    routed = SCHEDULED_TOKENS * mlp.router.chosen * (hidden + mlp.inner) + mlp.router.experts * mlp.inner * hidden
    return max(2 * SCHEDULED_TOKENS * (width + 3 * (mlp.shared.inner if mlp.shared else 0)), 4 * routed)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
