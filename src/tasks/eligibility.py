"""The rules that every family shares: geometry that the attention kernels take, and lengths that the model knows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mobius.components.cache import Heads
from mobius.components.errors import Problem
from mobius.components.mla import LatentAttention
from mobius.components.moe import Experts
from mobius.components.recurrent import GatedDelta
from mobius.components.rope import Rope
from mobius.tasks.config import DecoderConfig

if TYPE_CHECKING:
    from mobius.tasks.task import Target

MAX_HEAD_SIZE = 256
MAX_LATENT_SIZE = 576
MAX_LINEAR_SIZE = 128
_OTHER_MODEL = "No option changes this; export a model with another geometry."


def decoder_eligibility(config: DecoderConfig, target: Target) -> Iterator[Problem]:
    for layer in dict.fromkeys(config.layers):
        if isinstance(layer.attention, LatentAttention):
            yield from _latent_geometry(layer.attention, config.positions.rope, target.absorbed)
        elif isinstance(layer.attention, GatedDelta):
            yield from _recurrent_geometry(layer.attention)
        else:
            yield from _geometry(layer.attention.heads, config.positions.rope)
        if isinstance(layer.mlp, Experts) and target.cuda:
            yield from _expert_geometry(layer.mlp)
    if target.kv_cache and config.latent and target.absorbed:
        yield Problem(
            "The latent cache cannot be quantized.", "Add --features decompressed-attention, or drop --kv-cache."
        )
    if target.gpu_memory and config.state_bytes(target.dtype):
        cause = "--gpu-memory cannot predict what the Engine allocates for recurrent layers."
        yield Problem(cause, "Drop it. --max-batch-size sets their share, and the cache takes a share of the rest.")
    if target.runtime != "ort-genai" and config.state_bytes(target.dtype):
        yield Problem(f"The {target.runtime} runtime cannot load recurrent layers.", "Pass --runtime ort-genai.")
    if target.decompressed and not config.latent:
        yield Problem("This model has no latent attention to decompress.", "Drop the decompressed-attention feature.")
    yield from _length(config, target.context_length)


def _geometry(heads: Heads, rope: Rope, widest: int = MAX_HEAD_SIZE) -> Iterator[Problem]:
    if heads.size % 16 or heads.size > widest:
        cause = f"The head size is {heads.size}; the attention kernels take multiples of 16 up to {widest}."
        yield Problem(cause, _OTHER_MODEL)
    elif rope.size % 16 or not rope.size:
        yield Problem(f"RoPE covers {rope.size} channels of a head; the kernels take multiples of 16.", _OTHER_MODEL)
    if heads.query % heads.key_value:
        cause = f"{heads.query} query heads cannot be shared evenly among {heads.key_value} key/value heads."
        yield Problem(cause, "Correct num_attention_heads or num_key_value_heads in config.json.")


def _latent_geometry(attention: LatentAttention, rope: Rope, absorbed: bool) -> Iterator[Problem]:
    if absorbed:
        yield from _geometry(attention.latent_heads, rope, MAX_LATENT_SIZE)
        return
    yield from _geometry(attention.heads, rope)
    if attention.value > attention.heads.size:
        cause = f"Value heads ({attention.value}) wider than key heads ({attention.heads.size}) cannot be decompressed."
        yield Problem(cause, "Pass --features paged-attention, and no other feature.")


def _recurrent_geometry(layer: GatedDelta) -> Iterator[Problem]:
    if layer.value_heads % layer.key_heads:
        cause = f"{layer.value_heads} linear value heads cannot be shared evenly among {layer.key_heads} key heads."
        yield Problem(cause, "Correct linear_num_value_heads or linear_num_key_heads in config.json.")
    for size in (layer.key_size, layer.value_size):
        if size % 16 or size > MAX_LINEAR_SIZE:
            cause = f"A linear attention head has size {size}; mobius takes multiples of 16 up to {MAX_LINEAR_SIZE}."
            yield Problem(cause, _OTHER_MODEL)
    if not 2 <= layer.kernel <= 8:
        yield Problem(f"linear_conv_kernel_dim is {layer.kernel}; mobius takes 2 to 8.", _OTHER_MODEL)


def _expert_geometry(experts: Experts) -> Iterator[Problem]:
    for key, size in (("hidden_size", experts.hidden), ("moe_intermediate_size", experts.inner)):
        if size % 8 or size < 16:
            yield Problem(f"{key} is {size}; the CUDA MoE kernel takes multiples of 8, from 16.", "Pass --ep cpu.")


def _length(config: DecoderConfig, length: int) -> Iterator[Problem]:
    longest = config.positions.max_length
    if config.plain_length and length > config.plain_length:
        cause = f"Past {config.plain_length} tokens this model uses dual-chunk attention, which cannot be exported."
        yield Problem(cause, f"Pass --context-length {config.plain_length} or less; up to there attention is plain.")
    elif length > longest:
        fix = f"Pass --context-length {longest} or less"
        if type(config.positions.rope) is Rope:
            fix += f", or stretch the model's positions with --yarn FACTOR (at least {math.ceil(length / longest)})"
        yield Problem(f"--context-length {length} is past the {longest} tokens that the model knows.", fix + ".")
