"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and a head that drafts."""

from dataclasses import replace

from mobius.components.attention import Attention
from mobius.components.cache import Heads
from mobius.components.mlp import MLP
from mobius.components.moe import Experts
from mobius.components.norm import Norm
from mobius.components.recurrent import GatedDelta
from mobius.tasks.config import FULL, DecoderConfig, Layer, layer_count, parse_decoder
from mobius.tasks.decoder import DRAFT_HEAD, VISION
from mobius.tasks.experts import parse_router
from mobius.tasks.positions import parse_positions
from mobius.tasks.qwen_moe import sparse_layers
from mobius.tasks.raw import MAX_HEADS, RawConfig
from mobius.tasks.task import Task

LINEAR = "linear_attention"


def _parse(raw: RawConfig, mlps: list[MLP | Experts], grouped: bool = False) -> DecoderConfig:
    """Every norm but Gated DeltaNet's own stores its weights less one."""
    hidden, size, eps = raw.integer("hidden_size"), raw.integer("head_dim"), raw.number("rms_norm_eps")
    query, key_value = (raw.integer(key, most=MAX_HEADS) for key in ("num_attention_heads", "num_key_value_heads"))
    heads, bias = Heads(query, key_value, size, qk_norm=Norm(size, eps, centred=True)), raw.flag("attention_bias")
    full = Attention(hidden, heads, bias, bias, gated=True)
    if not raw.flag("attn_output_gate", True):
        raw.reject("attn_output_gate", "transformers always applies the gate, so the config and the reference disagree")
    raw.choice("output_gate_type", ("silu", "swish"))
    keys = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim")
    key_heads, key_size, value_heads, value_size, kernel = (raw.integer(f"linear_{x}", most=MAX_HEADS) for x in keys)
    recurrent = GatedDelta(hidden, key_heads, key_size, value_heads, value_size, kernel, eps, grouped)

    step = raw.integer("full_attention_interval")
    kinds = raw.per_layer("layer_types", (FULL, LINEAR), [LINEAR if (i + 1) % step else FULL for i in range(len(mlps))])
    if FULL not in kinds:
        raw.reject("layer_types", f"the runtime needs at least one {FULL} layer", "Export a model that has one.")
    # M-RoPE gives a token three positions, which for text are the same.
    positions = parse_positions(raw, size, partial=True, harmless=("mrope_section", "mrope_interleaved"))
    config = parse_decoder(raw, positions, [full if kind == FULL else recurrent for kind in kinds], mlps)
    norm = replace(config.norm, centred=True)
    return replace(config, norm=norm, draft_layer=Layer(full, mlps[-1]), attachments=(DRAFT_HEAD, VISION))


def _experts(raw: RawConfig) -> Experts:
    hidden, router = raw.integer("hidden_size"), parse_router(raw, "num_experts", normalize=True)
    shared = MLP(hidden, raw.integer("shared_expert_intermediate_size"))
    return Experts(hidden, raw.integer("moe_intermediate_size"), router, shared=shared, shared_gate=True)


def parse_dense(raw: RawConfig) -> DecoderConfig:
    return _parse(raw, [MLP(raw.integer("hidden_size"), raw.integer("intermediate_size"))] * layer_count(raw))


def parse_moe(raw: RawConfig) -> DecoderConfig:
    experts = _experts(raw)
    if not experts.router.normalize:
        raw.reject("norm_topk_prob", "transformers ignores it in this family, so the config and the reference disagree")
    return _parse(raw, [experts] * layer_count(raw))


def parse_next(raw: RawConfig) -> DecoderConfig:
    experts, dense = _experts(raw), MLP(raw.integer("hidden_size"), raw.integer("intermediate_size"))
    return _parse(raw, [experts if sparse else dense for sparse in sparse_layers(raw)], grouped=True)


_COMMON = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 256, "partial_rotary_factor": 0.25}
_COMMON |= {"full_attention_interval": 4, "linear_conv_kernel_dim": 4, "num_key_value_heads": 2}
_COMMON |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
_COMMON |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}

QWEN3_5_TEXT = Task(_COMMON | {"num_key_value_heads": 4}, parse_dense)
QWEN3_5_MOE_TEXT = Task(_COMMON | {"num_experts_per_tok": 8}, parse_moe)
QWEN3_5, QWEN3_5_MOE = (replace(task, nested=True) for task in (QWEN3_5_TEXT, QWEN3_5_MOE_TEXT))
QWEN3_NEXT = Task(_COMMON | {"num_experts_per_tok": 10}, parse_next)
