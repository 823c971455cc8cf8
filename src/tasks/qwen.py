"""Qwen2, Qwen2.5 (the same model_type) and Qwen3."""

from mobius.tasks.config import FULL, SLIDING, DecoderConfig, layer_count, parse_grouped_query, parse_windows
from mobius.tasks.raw import MAX_POSITIONS, RawConfig
from mobius.tasks.task import Task

DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "max_window_layers": 28}


def window_size(raw: RawConfig) -> int | None:
    """Most Qwen configs declare a window and leave it off."""
    raw.read.add("sliding_window")
    return raw.nullable("sliding_window", 4096, most=MAX_POSITIONS) if raw.flag("use_sliding_window") else None


def _windows(raw: RawConfig) -> list[int | None]:
    """The first max_window_layers layers see everything."""
    window, first = window_size(raw), raw.integer("max_window_layers", least=0)
    return parse_windows(raw, window, [SLIDING if window and i >= first else FULL for i in range(layer_count(raw))])


def parse_qwen2(raw: RawConfig) -> DecoderConfig:
    """Q, K and V always have a bias; no key says so."""
    return parse_grouped_query(raw, _windows(raw), qkv_bias=True)


def parse_qwen3(raw: RawConfig) -> DecoderConfig:
    """Q and K are normalized per head."""
    bias = raw.flag("attention_bias")
    return parse_grouped_query(raw, _windows(raw), qkv_bias=bias, output_bias=bias, qk_norm=True)


def qwen3_yarn_base(declared: int) -> int:
    """Qwen3 declares 40,960 positions, but its model cards stretch the 32,768 that it was trained on."""
    return 32768 if declared == 40960 else declared


QWEN2 = Task(DEFAULTS, parse_qwen2)
QWEN3 = Task({**DEFAULTS, "head_dim": 128}, parse_qwen3, yarn_base=qwen3_yarn_base)
