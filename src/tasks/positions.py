"""config.json's RoPE keys, in every spelling, and the context lengths that they allow."""

import math
from dataclasses import dataclass, replace
from typing import Any

from mobius.components.rope import BandedRope, LinearRope, LongRope, Rope, YarnRope
from mobius.tasks.raw import MAX_POSITIONS, RawConfig

_HARMLESS_KEYS = {"finetuned", "factor", "original_max_position_embeddings"}  # where the type has no use for them


@dataclass(frozen=True)
class Positions:
    rope: Rope
    default_length: int
    max_length: int


def rope_section(raw: RawConfig) -> RawConfig:
    """As in transformers, the old key wins over the new one."""
    return raw.section("rope_scaling" if raw.get("rope_scaling") else "rope_parameters")


def parse_positions(
    raw: RawConfig, head_size: int, *, partial: bool = False, interleaved: bool = False, harmless: tuple[str, ...] = ()
) -> Positions:
    """`partial` says whether the family honours partial_rotary_factor. `harmless` keys have no effect in it."""
    section = rope_section(raw)
    section.read.update(harmless)

    def holder(key: str) -> RawConfig:
        return section if section.has(key) else raw

    share = holder("partial_rotary_factor").number("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and not partial):
        why = "transformers rotates whole heads in this family, so the config and the reference disagree"
        holder("partial_rotary_factor").reject(
            "partial_rotary_factor", why, "Remove the key if it was never in effect."
        )
        share = 1
    size, theta = int(head_size * share), holder("rope_theta").number("rope_theta", 10_000, above=1)
    if not section.has("rope_theta") and not raw.has("rope_theta") and raw.section("rope_parameters").has("rope_theta"):
        why = "it hides rope_parameters, so transformers would drop the rope_theta there and use 10000"
        raw.reject("rope_scaling", why, "Move its keys into rope_parameters.")

    declared = raw.integer("max_position_embeddings", most=MAX_POSITIONS)
    original_in = raw if raw.has("original_max_position_embeddings") else section
    original = original_in.integer("original_max_position_embeddings", declared, least=2, most=MAX_POSITIONS)

    section.read.add("type")
    known = len(section.problems)
    kind = section.choice("rope_type" if section.has("rope_type") else "type", ("default", *_SCALINGS))
    positions = Positions(Rope(size, theta), declared, declared)
    if len(section.problems) > known:
        return positions
    if kind != "default":
        positions = _SCALINGS[kind](section, size, theta, declared, original)
    elif section.number("factor", 1) != 1:
        section.reject("factor", "no rope_type says how to apply it", 'Add "rope_type", or remove the factor.')
    for key in sorted(section.values.keys() - section.read - _HARMLESS_KEYS):
        if section.has(key):
            section.reject(key, f"{kind} RoPE in mobius has no such parameter", "Remove it if it has no effect.")
    return replace(positions, rope=replace(positions.rope, interleaved=interleaved))


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1


def _stretched(declared: int, original: int, factor: float) -> int:
    return max(declared, min(int(original * factor), MAX_POSITIONS))


def _linear(section: RawConfig, size: int, theta: float, declared: int, original: int) -> Positions:
    factor = section.number("factor")
    return Positions(LinearRope(size, theta, factor=factor), declared, _stretched(declared, original, factor))


def _yarn(section: RawConfig, size: int, theta: float, declared: int, original: int) -> Positions:
    def optional(key: str, default: float) -> float:
        return section.number(key) if section.get(key) else default

    factor = section.number("factor", declared / original)
    weight, overall = optional("mscale", 0), optional("mscale_all_dim", 0)
    magnitude = yarn_magnitude(factor)
    if weight and overall:
        magnitude = yarn_magnitude(factor, weight) / yarn_magnitude(factor, overall)
    rope = YarnRope(
        size,
        theta,
        section.number("attention_factor", magnitude),
        factor=factor,
        original_length=original,
        beta_fast=optional("beta_fast", 32),
        beta_slow=optional("beta_slow", 1),
        truncate=section.flag("truncate", "truncate" not in section.values),
    )
    # Model cards tell users to add the scaling and to leave max_position_embeddings alone.
    length = _stretched(declared, original, factor)
    return Positions(rope, length, length)


def _llama3(section: RawConfig, size: int, theta: float, declared: int, original: int) -> Positions:
    low = section.number("low_freq_factor")
    high = section.number("high_freq_factor", above=low)
    rope = BandedRope(size, theta, factor=section.number("factor"), original_length=original, low=low, high=high)
    return Positions(rope, declared, declared)


def _longrope(section: RawConfig, size: int, theta: float, declared: int, original: int) -> Positions:
    factor = section.number("factor", declared / original)
    magnitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1
    short, long = section.numbers("short_factor", size // 2), section.numbers("long_factor", size // 2)
    magnitude = section.number("attention_factor", magnitude)
    rope = LongRope(size, theta, magnitude, original_length=original, short=short, long=long)
    # transformers switches factors when a sequence outgrows the original length. One table cannot.
    return Positions(rope, declared if short == long else min(original, declared), declared)


_SCALINGS = {"linear": _linear, "yarn": _yarn, "llama3": _llama3, "longrope": _longrope}


def with_yarn(values: dict[str, Any], factor: float, original_length: int) -> dict[str, Any]:
    """The config as it would be after the edit that Qwen's model cards describe."""
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
    section = {key: value for key, value in rope_section(RawConfig(values)).values.items() if key != "type"}
    return {**values, "rope_scaling": None, "rope_parameters": {**section, **scaling}}
