"""The rules that every family shares: geometry that the attention kernels take, and lengths that the model knows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mobius.components.cache import Heads
from mobius.components.errors import Problem
from mobius.components.rope import Rope
from mobius.tasks.config import DecoderConfig

if TYPE_CHECKING:
    from mobius.tasks.task import Target

MAX_HEAD_SIZE = 256
_OTHER_MODEL = "No option changes this; export a model with another geometry."


def decoder_eligibility(config: DecoderConfig, target: Target) -> Iterator[Problem]:
    for heads in dict.fromkeys(layer.attention.heads for layer in config.layers):
        yield from _geometry(heads, config.positions.rope)
    yield from _length(config, target.context_length)


def _geometry(heads: Heads, rope: Rope) -> Iterator[Problem]:
    if heads.size % 16 or heads.size > MAX_HEAD_SIZE:
        cause = f"The head size is {heads.size}; the attention kernels take multiples of 16 up to {MAX_HEAD_SIZE}."
        yield Problem(cause, _OTHER_MODEL)
    elif rope.size % 16 or not rope.size:
        yield Problem(f"RoPE covers {rope.size} channels of a head; the kernels take multiples of 16.", _OTHER_MODEL)
    if heads.query % heads.key_value:
        cause = f"{heads.query} query heads cannot be shared evenly among {heads.key_value} key/value heads."
        yield Problem(cause, "Correct num_attention_heads or num_key_value_heads in config.json.")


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
