"""Llama-style models (Llama, SmolLM2, MiniCPM5), Mistral and Phi-3."""

from mobius.tasks.config import SLIDING, DecoderConfig, layer_count, parse_grouped_query, parse_windows
from mobius.tasks.raw import MAX_POSITIONS, RawConfig
from mobius.tasks.task import Task


def parse_llama(raw: RawConfig) -> DecoderConfig:
    bias = raw.flag("attention_bias")
    return parse_grouped_query(raw, qkv_bias=bias, output_bias=bias, mlp_bias=raw.flag("mlp_bias"))


def parse_mistral(raw: RawConfig) -> DecoderConfig:
    """The window is on unless it is null: there is no use_sliding_window."""
    window = raw.nullable("sliding_window", 4096, most=MAX_POSITIONS)
    return parse_grouped_query(raw, parse_windows(raw, window, [SLIDING] * layer_count(raw)) if window else None)


def parse_phi3(raw: RawConfig) -> DecoderConfig:
    """The projections come packed, and RoPE may cover only a part of each head."""
    if "yarn" in (
        raw.section(key).get(kind) for key in ("rope_scaling", "rope_parameters") for kind in ("type", "rope_type")
    ):
        raw.reject("model_type", 'this family reads "yarn" as LongRoPE', 'Drop --yarn, or name the type "longrope".')
    window = raw.nullable("sliding_window", None, most=MAX_POSITIONS)
    return parse_grouped_query(raw, [window] * layer_count(raw), packed=True, partial_rotary=True)


LLAMA = Task({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}, parse_llama)
MISTRAL = Task({"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "num_key_value_heads": 8}, parse_mistral)
PHI3 = Task(
    {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}, parse_phi3
)
