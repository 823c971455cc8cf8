"""DeepSeek-V2, DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts after some dense layers."""

from dataclasses import replace

from mobius.components.mlp import MLP
from mobius.components.moe import Experts, Router, SigmoidRouter
from mobius.tasks.config import DecoderConfig, layer_count
from mobius.tasks.experts import parse_router
from mobius.tasks.latent import parse_latent
from mobius.tasks.raw import RawConfig
from mobius.tasks.task import Task


def _mlps(raw: RawConfig, router: Router, bias: bool = False) -> list[MLP | Experts]:
    hidden, inner = raw.integer("hidden_size"), raw.integer("moe_intermediate_size")
    shared = MLP(hidden, inner * raw.integer("n_shared_experts"), bias)
    kinds: dict[str, MLP | Experts] = {
        "dense": MLP(hidden, raw.integer("intermediate_size"), bias),
        "sparse": Experts(hidden, inner, router, raw.number("routed_scaling_factor"), shared),
    }
    if raw.integer("moe_layer_freq", 1) != 1:
        raw.reject("moe_layer_freq", "transformers ignores it, so the config and the reference disagree")
    first = raw.integer("first_k_dense_replace", least=0)
    default = ["dense" if i < first else "sparse" for i in range(layer_count(raw))]
    return [kinds[kind] for kind in raw.per_layer("mlp_layer_types", tuple(kinds), default)]


def parse_v2(raw: RawConfig) -> DecoderConfig:
    """Softmax routing, limited to some groups in the large model."""
    raw.choice("scoring_func", ("softmax",))
    grouped = raw.choice("topk_method", ("greedy", "group_limited_greedy")) != "greedy"
    router = parse_router(raw, "n_routed_experts", grouped=grouped)
    if router.normalize:
        raw.reject("norm_topk_prob", "transformers ignores it in this family, so the config and the reference disagree")
    return parse_latent(raw, _mlps(raw, router, raw.flag("mlp_bias")), interleaved=True, query_rank=1536, value=128)


def parse_v3(raw: RawConfig, query_rank: int = 1536, value: int = 128) -> DecoderConfig:
    """Sigmoid routing. The checkpoint may end with layers that predict further tokens."""
    raw.choice("scoring_func", ("sigmoid",))
    raw.choice("topk_method", ("noaux_tc",))
    mlps = _mlps(raw, parse_router(raw, "n_routed_experts", SigmoidRouter, grouped=True, normalize=True))
    interleaved = raw.flag("rope_interleave", "rope_interleave" not in raw.values)
    config = parse_latent(raw, mlps, interleaved=interleaved, query_rank=query_rank, value=value)
    extra = raw.integer("num_nextn_predict_layers", raw.get("num_mtp_layers", 1), least=0, most=16)
    return replace(config, prediction_layers=extra)


def parse_glm(raw: RawConfig) -> DecoderConfig:
    return parse_v3(raw, query_rank=768, value=256)


_COMMON = {"rms_norm_eps": 1e-6, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_V2 = {"max_position_embeddings": 2048, "first_k_dense_replace": 0, "n_shared_experts": 2, "routed_scaling_factor": 1}
_V3 = {"max_position_embeddings": 4096, "first_k_dense_replace": 3, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_V3 |= {"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
_GLM = {"max_position_embeddings": 202752, "first_k_dense_replace": 1, "routed_scaling_factor": 1.8}
_GLM |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5, "qk_nope_head_dim": 192}

DEEPSEEK_V2 = Task(_COMMON | _V2, parse_v2)
DEEPSEEK_V3 = Task(_COMMON | _V3, parse_v3)
GLM4_MOE_LITE = Task(_COMMON | _V3 | _GLM, parse_glm)
