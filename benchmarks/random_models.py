"""Checkpoints with random weights at published geometries. Step times do not depend on the values.

python benchmarks/random_models.py qwen3-0.6b FOLDER    # or qwen3-0.6b:12, for 12 layers
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EOS = 258


def sizes(model_type, layers, hidden, inner, heads, kv_heads, vocabulary, positions, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        **others,
    }


QWEN3 = {"vocabulary": 151936, "positions": 40960, "head_dim": 128, "rope_theta": 1e6}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
QWEN3_5 = {"vocabulary": 248320, "positions": 262144, "rope_parameters": MROPE, "mtp_num_hidden_layers": 1}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
# What a row leaves out is transformers' default for the type.
GEOMETRIES = {
    "qwen3-0.6b": sizes("qwen3", 28, 1024, 3072, 16, 8, **QWEN3, tie_word_embeddings=True),
    "qwen3-1.7b": sizes("qwen3", 28, 2048, 6144, 16, 8, **QWEN3, tie_word_embeddings=True),
    "qwen3-4b": sizes("qwen3", 36, 2560, 9728, 32, 8, **QWEN3, tie_word_embeddings=True),
    "qwen3-8b": sizes("qwen3", 36, 4096, 12288, 32, 8, **QWEN3),
    "qwen2.5-0.5b": sizes("qwen2", 24, 896, 4864, 14, 2, 151936, 32768, rope_theta=1e6, tie_word_embeddings=True),
    "qwen2.5-7b": sizes("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768, rope_theta=1e6),
    "qwen2.5-72b": sizes("qwen2", 80, 8192, 29568, 64, 8, 152064, 32768, rope_theta=1e6),
    "llama-3.2-1b": sizes("llama", 16, 2048, 8192, 32, 8, 128256, 131072, rope_theta=5e5, tie_word_embeddings=True),
    "mistral-7b": sizes("mistral", 32, 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096),
    "phi-3-mini": sizes("phi3", 32, 3072, 8192, 32, 32, 32064, 4096, sliding_window=2047),
    "minicpm3-4b": sizes("minicpm3", 62, 2560, 6400, 40, 40, 73448, 32768),
    "qwen3-30b-a3b": sizes("qwen3_moe", 48, 2048, 6144, 32, 4, **QWEN3, norm_topk_prob=True),
    "deepseek-v2-lite": {
        **sizes("deepseek_v2", 27, 2048, 10944, 16, 16, 102400, 163840),
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 6,
        "rope_parameters": {**YARN, "rope_theta": 1e4, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "glm-4.7-flash": sizes("glm4_moe_lite", 47, 2048, 10240, 20, 20, 154880, 202752, rope_theta=1e6),
    "qwen3-next-80b-a3b": sizes("qwen3_next", 48, 2048, 5120, 16, 2, 151936, 262144),
    "qwen3.5-0.8b": sizes(
        "qwen3_5", 24, 1024, 3584, 8, 2, **QWEN3_5, linear_num_value_heads=16, tie_word_embeddings=True
    ),
    "qwen3.5-27b": sizes("qwen3_5", 64, 5120, 17408, 24, 4, **QWEN3_5, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": sizes("qwen3_5_moe", 40, 2048, 512, 16, 2, **QWEN3_5),
}


class PredictionHead(torch.nn.Module):
    """The `mtp.` tensors of a hybrid Qwen, which transformers does not load, in the modules of its `decoder`."""

    def __init__(self, decoder):
        super().__init__()
        config, hidden = decoder.config, decoder.config.hidden_size
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = torch.nn.ModuleList([type(decoder.layers[0])(config, config.layer_types.index("full_attention"))])
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, type(decoder.norm)(hidden, config.rms_norm_eps))


def new_model(model_type, **values):
    """A Qwen3.5 comes as it is published: inside a model that also sees, though with a tiny vision tower."""
    if model_type not in ("qwen3_5", "qwen3_5_moe"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
    outer = {key: values[key] for key in ("tie_word_embeddings", "dtype") if key in values}
    config = AutoConfig.for_model(model_type, text_config=values, vision_config=vision, **outer)
    return AutoModelForImageTextToText.from_config(config)


def save_tokenizer(folder):
    """One token for each byte, and three special ones."""
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special).save_pretrained(folder)


def begin_checkpoint(folder, geometry):
    """Saves all but the weights, and returns those as tensors with no values."""
    with torch.device("meta"):
        model = new_model(**geometry, bos_token_id=EOS, eos_token_id=EOS, pad_token_id=EOS, dtype="bfloat16")
        tensors = model.state_dict()
        if "mtp_num_hidden_layers" in geometry:
            tensors |= PredictionHead(model.get_decoder()).state_dict(prefix="mtp.")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_tokenizer(folder)
    return {name: x for name, x in tensors.items() if not (model.config.tie_word_embeddings and "lm_head" in name)}


def shard_header(tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def hollow_checkpoint(folder, geometry):
    """Its weights are holes in a sparse file: right headers, and no disk used."""
    tensors = begin_checkpoint(folder, geometry)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(shard_header(tensors)) + sum(2 * x.numel() for x in tensors.values()))
    return folder


def random_pool():
    """Values at the scale of trained weights. Their number is prime, so repeats do not line up with a matrix's rows."""
    return torch.randn(9_999_991, generator=torch.Generator().manual_seed(0)) * 0.02


def write_random_checkpoint(folder, geometry):
    """Writes bf16 shards from one pool of random numbers, so that it never holds the model."""
    tensors = begin_checkpoint(folder, geometry)
    pool = random_pool().bfloat16()
    count = min(16, len(tensors))
    shards = {f"model-{i + 1:05}-of-{count:05}.safetensors": list(tensors)[i::count] for i in range(count)}

    def write(shard):
        with (folder / shard).open("wb") as file:
            file.write(shard_header({name: tensors[name] for name in shards[shard]}))
            for name in shards[shard]:
                left, skip = tensors[name].numel(), list(tensors).index(name) * 1009
                values = pool[skip : skip + left] + 1 if "norm" in name else pool[skip:]
                while left:
                    left -= file.write(values[:left].view(torch.int16).numpy()) // 2

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, shards))
    places = {name: shard for shard, names in shards.items() for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


if __name__ == "__main__":
    name, _, layers = sys.argv[1].partition(":")
    write_random_checkpoint(
        Path(sys.argv[2]), GEOMETRIES[name] | ({"num_hidden_layers": int(layers)} if layers else {})
    )
