"""Qwen2-MoE and Qwen3-MoE: the dense Qwens' attention, with experts in most layers."""

from dataclasses import replace

from mobius.components.mlp import MLP
from mobius.components.moe import Experts
from mobius.tasks import qwen
from mobius.tasks.config import FULL, SLIDING, DecoderConfig, layer_count, parse_grouped_query, parse_windows
from mobius.tasks.experts import parse_router
from mobius.tasks.raw import RawConfig
from mobius.tasks.task import Task


def sparse_layers(raw: RawConfig) -> list[bool]:
    """Whether each layer has experts."""
    step, kept = raw.integer("decoder_sparse_step", 1), raw.get("mlp_only_layers", [])
    if not isinstance(kept, list):
        raw.reject("mlp_only_layers", "it must be a list of layer numbers")
        kept = []
    return [i not in kept and (i + 1) % step == 0 for i in range(layer_count(raw))]


def _with_experts(raw: RawConfig, dense: DecoderConfig, shared: MLP | None) -> DecoderConfig:
    router, inner = parse_router(raw, "num_experts"), raw.integer("moe_intermediate_size")
    experts = Experts(dense.norm.size, inner, router, shared=shared, shared_gate=True)
    layers = zip(dense.layers, sparse_layers(raw), strict=True)
    return replace(dense, layers=tuple(replace(x, mlp=experts) if sparse else x for x, sparse in layers))


def parse_qwen2_moe(raw: RawConfig) -> DecoderConfig:
    """It has a gated shared expert. A window covers every other layer, below max_window_layers."""
    window, last = qwen.window_size(raw), raw.integer("max_window_layers", least=0)
    kinds = [SLIDING if window and i % 2 == 0 and i < last else FULL for i in range(layer_count(raw))]
    dense = parse_grouped_query(raw, parse_windows(raw, window, kinds), qkv_bias=raw.flag("qkv_bias", True))
    return _with_experts(raw, dense, MLP(dense.norm.size, raw.integer("shared_expert_intermediate_size")))


def parse_qwen3_moe(raw: RawConfig) -> DecoderConfig:
    """It has no shared expert. A window covers every layer."""
    bias, windows = raw.flag("attention_bias"), [qwen.window_size(raw)] * layer_count(raw)
    return _with_experts(raw, parse_grouped_query(raw, windows, qkv_bias=bias, output_bias=bias, qk_norm=True), None)


QWEN2_MOE = Task({**qwen.DEFAULTS, "num_experts_per_tok": 4}, parse_qwen2_moe)
QWEN3_MOE = Task({**qwen.DEFAULTS, "num_experts_per_tok": 8}, parse_qwen3_moe, yarn_base=qwen.qwen3_yarn_base)
