"""What an export reports."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mobius.components.rope import LongRope
from mobius.components.window import reach
from mobius.exporter import manifest
from mobius.exporter.memory import STATE_COPIES, Fit
from mobius.exporter.plan import Package, Plan
from mobius.exporter.source import SINGLE
from mobius.tasks.decoder import VISION
from mobius.tasks.task import DECOMPRESSED_ATTENTION


@dataclass(frozen=True)
class Summary:
    """What an export wrote, or what a dry run would write."""

    model: str
    revision: str | None
    model_type: str
    out: str
    dry_run: bool
    features: tuple[str, ...]
    ep: str
    dtype: str
    quantize: str | None
    kv_cache: str | None
    runtime: str
    context_length: int
    size_bytes: int
    cache_bytes_per_token: int
    gpu_memory: Fit | None
    files: tuple[str, ...]
    notes: tuple[str, ...]


def summarize(plan: Plan, package: Package, out: Path, written: int | None) -> Summary:
    """`written` is the size on disk, or None for a dry run."""
    target = plan.target
    return Summary(
        model=plan.source.name,
        revision=plan.source.commit,
        model_type=plan.values["model_type"],
        out=str(out),
        dry_run=written is None,
        features=target.features,
        ep=target.ep,
        dtype=str(target.dtype),
        quantize=target.quantize,
        kv_cache=target.kv_cache and str(target.kv_cache),
        runtime=target.runtime,
        context_length=target.context_length,
        size_bytes=written or package.size,
        cache_bytes_per_token=package.cache.bytes_per_token,
        gpu_memory=package.memory,
        files=tuple(json.loads(package.files[manifest.FILE])["files"]),
        notes=(*_notes(plan, package), *plan.tokenizer.notes, *plan.generation.notes),
    )


def _notes(plan: Plan, package: Package) -> Iterator[str]:
    """What the package leaves out, and what a choice costs."""
    values, checkpoint, config, target = plan.values, plan.weights.checkpoint, plan.config, plan.target
    cache = package.cache
    if VISION in (left_out := plan.left_out):
        yield "The vision tower is left out: the package takes text only."
    if set(left_out) - {VISION}:
        yield "The checkpoint's next-token-prediction layers are left out. They only draft; the output is the same."
    if package.draft_head:
        yield "The Engine drafts with the MTP head, and then has no prefix cache. For long shared prompts: --no-mtp."
    if target.paged and (state := STATE_COPIES * config.state_bytes(target.dtype)):
        batch = target.max_batch_size
        yield f"Recurrent states take {batch * state / 1e6:,.0f} MB for {batch} requests at once; see --max-batch-size."
    if SINGLE not in checkpoint.shards and plan.source.has(SINGLE):
        yield f"The weights are the shards that the index lists. {SINGLE}, which transformers prefers, was not read."
    if values.get("auto_map"):
        yield f"The checkpoint's own code was not run: this is transformers' {values['model_type']} model."
    rope = config.positions.rope
    if isinstance(rope, LongRope) and rope.short != rope.long:
        if target.context_length > rope.original_length:
            yield f"LongRoPE's long factors always apply; transformers uses them only past {rope.original_length}."
        else:
            yield f"LongRoPE's short factors cover {rope.original_length} tokens; see --context-length for more."
    heads, window = cache.buffers[0], min(filter(None, map(cache.window, cache.buffers)), default=0)
    if target.cuda and config.latent and target.absorbed:
        yield f"The latent cache is small, but its kernel is slow. Add --features {DECOMPRESSED_ATTENTION} for speed."
    elif target.cuda and target.block_size < (block := max(heads.flash_block, 128 if target.kv_cache else 0)):
        yield f"Blocks under {block} tokens can miss the fast CUDA kernels, and then run on much slower ones."
    if target.cuda and target.paged and not target.kv_cache and window > reach(window, target.block_size):
        yield f"The sliding window can miss the fastest CUDA kernels. If requests fit in it: --context-length {window}."
    group = heads.query // heads.key_value
    if target.cuda and target.kv_cache and (heads.size not in (64, 128, 256) or group not in (4, 6, 8, 16, 32)):
        yield (
            f"With {group} query heads for each K/V head, of size {heads.size}, an 8-bit cache misses the fast CUDA "
            "kernel. It halves the cache, but decoding can be several times slower."
        )
    if target.quantize and (wide := package.wide_share) > 0.25:
        yield f"{wide:.0%} of the layers' bytes are not quantized: no kernel takes those shapes or formats."
