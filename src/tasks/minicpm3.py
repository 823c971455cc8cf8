"""MiniCPM3: latent attention and dense MLPs, with a scaled embedding, residual branches and logits."""

import math
from dataclasses import replace

from mobius.components.mlp import MLP
from mobius.components.norm import Norm
from mobius.tasks.config import DecoderConfig, layer_count
from mobius.tasks.latent import parse_latent
from mobius.tasks.raw import RawConfig
from mobius.tasks.task import Task


def parse_minicpm3(raw: RawConfig) -> DecoderConfig:
    hidden, layers = raw.integer("hidden_size"), layer_count(raw)
    mlps = [MLP(hidden, raw.integer("intermediate_size"), raw.flag("mlp_bias"))] * layers
    value = max(hidden // raw.integer("num_attention_heads"), 1)
    config = parse_latent(raw, mlps, interleaved=False, query_rank=768, value=value)
    branch = 1 if raw.values.get("scale_depth", 1.4) is None else raw.number("scale_depth", 1.4) / math.sqrt(layers)
    # Only RMSNorm reads the residual stream, and it ignores scale but for its epsilon. So instead of multiplying
    # every branch by `branch`, divide the stream by it, once, at the embedding.
    return replace(
        config,
        norm=Norm(hidden, config.norm.eps / branch**2),
        embedding_scale=raw.number("scale_emb", 12) / branch,
        logit_scale=(raw.nullable("dim_model_base", 256) or hidden) / hidden,
    )


_DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
MINICPM3 = Task({**_DEFAULTS, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32}, parse_minicpm3)
