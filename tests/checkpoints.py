"""Tiny random checkpoints, made and saved by transformers."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, EOS = 320, 258
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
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


def longrope(pairs, original):
    short, long = [1 + i / 20 for i in range(pairs)], [1 + i / 2 for i in range(pairs)]
    return rope("longrope", short_factor=short, long_factor=long, original_max_position_embeddings=original)


QWEN2 = {"model_type": "qwen2", "head_dim": 64}
QWEN3 = {"model_type": "qwen3", "head_dim": 64}
LLAMA = {"model_type": "llama", "head_dim": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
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
}


def make_checkpoint(folder, model_type, dtype=torch.bfloat16, **config):
    """Every weight is random, and large enough that attention is sharp: a wiring mistake changes the logits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**BASE, **config}))
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith("bias"):
                weight.normal_(0, 0.5)
            elif weight.ndim == 1:
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    """One token for each byte, and three special ones."""
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special).save_pretrained(folder)


def edit_json(path, drop=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps({**values, **changes}))


def edit_tensors(folder, change):
    """`change` alters the dict of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
