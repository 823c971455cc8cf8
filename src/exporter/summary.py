"""What an export reports."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mobius.components.rope import LongRope
from mobius.exporter.checkpoint import Checkpoint
from mobius.exporter.memory import Fit
from mobius.exporter.options import BLOCK_SIZE
from mobius.tasks.config import DecoderConfig
from mobius.tasks.task import DECOMPRESSED_ATTENTION, Target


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
    runtime: str
    context_length: int
    size_bytes: int
    cache_bytes_per_token: int
    gpu_memory: Fit | None
    files: tuple[str, ...]
    notes: tuple[str, ...]


def notes(values: dict[str, Any], checkpoint: Checkpoint, config: DecoderConfig, target: Target) -> Iterator[str]:
    """What the package leaves out, and what a choice costs."""
    if any(name.startswith(f"layers.{len(config.layers)}.") for name in checkpoint.entries):
        yield "The checkpoint's next-token-prediction layers are left out. They only draft; the output is the same."
    if values.get("auto_map"):
        yield f"The checkpoint's own code was not run: this is transformers' {values['model_type']} model."
    rope = config.positions.rope
    if isinstance(rope, LongRope) and rope.short != rope.long:
        if target.context_length > rope.original_length:
            yield f"LongRoPE's long factors always apply; transformers uses them only past {rope.original_length}."
        else:
            yield f"LongRoPE's short factors cover {rope.original_length} tokens; see --context-length for more."
    if target.cuda and config.latent and target.absorbed:
        yield f"The latent cache is small, but its kernel is slow. Add --features {DECOMPRESSED_ATTENTION} for speed."
    elif target.cuda and target.block_size < BLOCK_SIZE:
        yield f"Blocks under {BLOCK_SIZE} tokens can miss FlashAttention, and then run on much slower kernels."
