"""The config keys that every family with latent attention shares."""

from collections.abc import Sequence

from mobius.components.mla import LatentAttention
from mobius.components.mlp import MLP
from mobius.components.moe import Experts
from mobius.tasks.config import DecoderConfig, parse_decoder
from mobius.tasks.positions import parse_positions, rope_section, yarn_magnitude
from mobius.tasks.raw import MAX_HEADS, RawConfig


def parse_latent(
    raw: RawConfig, mlps: Sequence[MLP | Experts], *, interleaved: bool, query_rank: int, value: int
) -> DecoderConfig:
    """`query_rank` and `value` are the family's defaults for q_lora_rank and v_head_dim."""
    count, plain, rotary = (
        raw.integer(key, most=MAX_HEADS) for key in ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim")
    )
    if raw.integer("num_key_value_heads", count) != count:
        raw.reject("num_key_value_heads", "in latent attention it must equal num_attention_heads")
    if raw.get("index_topk") or raw.get("index_n_heads"):
        key = "index_topk" if raw.get("index_topk") else "index_n_heads"
        raw.reject(key, "a sparse attention indexer cannot be exported", "Export a model with dense attention.")

    # YaRN puts one factor into the RoPE tables, and this one, squared, into the softmax.
    rope, scale = rope_section(raw), (plain + rotary) ** -0.5
    positions = parse_positions(raw, rotary, interleaved=interleaved)
    if rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope.number("factor"), rope.number("mscale_all_dim")) ** 2
    attention = LatentAttention(
        hidden=raw.integer("hidden_size"),
        count=count,
        query_rank=raw.nullable("q_lora_rank", query_rank),
        rank=raw.integer("kv_lora_rank"),
        plain=plain,
        rotary=rotary,
        value=raw.integer("v_head_dim", value),
        scale=scale,
        bias=raw.flag("attention_bias"),
    )
    if attention.bias and not attention.query_rank:
        why = "mobius implements it only together with a q_lora_rank"
        raw.reject("attention_bias", why, "Export a model that has both, or no bias.")
    return parse_decoder(raw, positions, [attention] * len(mlps), mlps)
