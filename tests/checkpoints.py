"""Tiny random checkpoints, made and saved by transformers."""

import json
import math

import torch
from folders import SINGLE, edit_shard
from random_models import EOS, PredictionHead, new_model, save_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 320
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


def yarn(**parameters):
    return rope("yarn", **{"factor": 8.0, "original_max_position_embeddings": 128, **parameters})


def longrope(pairs, original, **others):
    short, long = [1 + i / 20 for i in range(pairs)], [1 + i / 2 for i in range(pairs)]
    return rope("longrope", short_factor=short, long_factor=long, original_max_position_embeddings=original, **others)


QWEN2 = {"model_type": "qwen2", "head_dim": 64}
QWEN3 = {"model_type": "qwen3", "head_dim": 64}
LLAMA = {"model_type": "llama", "head_dim": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
QWEN_MOE = {**EXPERTS, "num_experts": 8, "head_dim": 64}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
DEEPSEEK = {**LATENT, **EXPERTS, "n_routed_experts": 8, "first_k_dense_replace": 1, "q_lora_rank": 48}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "routed_scaling_factor": 2.5}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    **rope("default", partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True),
}
HYBRID_MOE = {**QWEN_MOE, **HYBRID, "shared_expert_intermediate_size": 64}
CASES = {
    **{
        f"{family}-{size}": {
            "model_type": family,
            "head_dim": size,
            "tie_word_embeddings": size == 64,
            **rope("default"),
        }
        for family in ("qwen2", "qwen3", "llama")
        for size in (16, 64, 128)
    },
    "head-96-group-7": {**QWEN2, "head_dim": 96, "num_attention_heads": 7, "num_key_value_heads": 1},
    "head-256-group-1": {**QWEN3, "head_dim": 256, "num_attention_heads": 2},
    "llama-biases": {**LLAMA, "attention_bias": True, "mlp_bias": True},
    "qwen3-biases": {**QWEN3, "attention_bias": True},
    "window-late-layers": {**QWEN2, **WINDOW, "max_window_layers": 1},
    "window-layer-types": {**QWEN3, **WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"model_type": "mistral", "head_dim": 128, "sliding_window": 7},
    "mistral-page-window": {"model_type": "mistral", "head_dim": 64, "sliding_window": 256},
    "rope-linear": {**LLAMA, **rope("linear", factor=4.0)},
    "rope-yarn": {**QWEN3, **yarn()},
    "rope-llama3": {
        **LLAMA,
        **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128),
    },
    "rope-longrope": {**LLAMA, **longrope(32, 512)},
    "phi3-partial-rotary": {"model_type": "phi3", "hidden_size": 256, **rope("default", partial_rotary_factor=0.75)},
    "qwen2-moe": {"model_type": "qwen2_moe", **QWEN_MOE, **WINDOW, "shared_expert_intermediate_size": 96},
    "qwen3-moe": {"model_type": "qwen3_moe", **QWEN_MOE, "norm_topk_prob": True},
    "qwen3-moe-stacked-interleaved": {
        "model_type": "qwen3_moe",
        **QWEN_MOE,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
        "stacked": True,
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        **DEEPSEEK,
        **yarn(mscale=0.707, mscale_all_dim=0.707),
        "q_lora_rank": None,
        "num_hidden_layers": 3,
    },
    "deepseek-v2-groups": {"model_type": "deepseek_v2", **DEEPSEEK, **GROUPS, "topk_method": "group_limited_greedy"},
    "deepseek-v3": {"model_type": "deepseek_v3", **DEEPSEEK, **GROUPS, **yarn(mscale=1.0, mscale_all_dim=0.5)},
    "deepseek-v3-unnormalized": {
        "model_type": "deepseek_v3",
        **DEEPSEEK,
        **GROUPS,
        "norm_topk_prob": False,
        "rope_interleave": False,
        "attention_bias": True,
        "stacked": True,
    },
    "glm4-moe-lite": {"model_type": "glm4_moe_lite", **DEEPSEEK, "v_head_dim": 64},
    "minicpm3": {
        "model_type": "minicpm3",
        **LATENT,
        **longrope(8, 512, factor=2.0),
        "q_lora_rank": 48,
        "dim_model_base": 48,
        "scale_depth": 0.9,
        "scale_emb": 3,
        "rms_norm_eps": 1e-2,
        "tie_word_embeddings": False,
    },
    "qwen3.5": {"model_type": "qwen3_5_text", **HYBRID, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3.5-mtp": {
        "model_type": "qwen3_5",
        **HYBRID,
        "intermediate_size": 128,
        "tie_word_embeddings": True,
        "mtp": True,
    },
    "qwen3.5-moe": {"model_type": "qwen3_5_moe", **HYBRID_MOE, "stacked": True, "attention_bias": True},
    "qwen3-next": {"model_type": "qwen3_next", **HYBRID_MOE, **rope("default"), "mlp_only_layers": [0], "mtp": True},
}


def make_checkpoint(folder, model_type, dtype=torch.bfloat16, stacked=False, on_grid=False, mtp=False, **config):
    """Every weight is random, and large enough that attention is sharp: a wiring mistake changes the logits."""
    torch.manual_seed(0)
    model = new_model(model_type, **{**BASE, **config})
    _randomize(model, on_grid, centred="linear_num_value_heads" in config)
    model.to(dtype).save_pretrained(folder, save_original_format=not stacked)
    if mtp:
        head = _randomize(PredictionHead(model.get_decoder()), on_grid, centred=True).to(dtype).state_dict()
        edit_tensors(folder, lambda tensors: tensors.update({f"mtp.{name}": x.cpu() for name, x in head.items()}))
    save_tokenizer(folder)
    return folder


@torch.no_grad()
def _randomize(model, on_grid, centred):
    for name, weight in model.state_dict().items():
        if name.endswith("bias"):
            weight.normal_(0, 0.1 if "e_score" in name else 0.5)
        elif name.endswith("A_log"):
            weight.uniform_(-6, 0)  # some heads remember hundreds of tokens
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5).sub_(int(centred and "linear_attn" not in name))
        elif on_grid and weight.shape[-1] % 32 == 0 and "gate.weight" not in name:
            weight.copy_(grid_values(weight.shape))
        else:
            weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
    return model


def grid_values(shape):
    """Values that int4, int8 and FP8 all hold exactly, so that transformers is an exact reference for each format.

    Each block of 32 is small powers of two and one -8, times a scale of its own whose sign and exponent are random.
    """
    blocks = (*shape[:-1], shape[-1] // 32)
    values = torch.tensor([-4.0, -2, -1, 0, 1, 2, 4])[torch.randint(7, (*blocks, 32))]
    values.scatter_(-1, torch.randint(32, (*blocks, 1)), -8.0)
    scales = torch.tensor([-2, -1, -0.5, 0.5, 1, 2])[torch.randint(6, (*blocks, 1))]
    return (values * scales * 2.0 ** round(math.log2(0.3 * shape[-1] ** -0.5))).view(shape)


def edit_json(path, drop=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps({**values, **changes}))


def edit_tensors(folder, change):
    """`change` alters the dict of tensors in place."""
    edit_shard(folder / SINGLE, change)
