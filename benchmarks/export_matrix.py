"""How long mobius takes to export each family, from each kind of checkpoint and to each format, beside `cp`.

    python benchmarks/export_matrix.py /dev/shm/work [ROW ...] [--runs 3] [--tiny]

A ROW is a name in ROWS. Checkpoints have the published widths and fewer layers. The multiple is of the time that `cp`,
at its best, needs for the larger of the checkpoint and the package. Needs the test extra, no GPU, and 12 GB in the
folder. What is made in it is removed.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from commands import export, timed

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

FORMATS = {
    "default": [],
    "f16": ["--dtype", "f16"],
    "cpu": ["--ep", "cpu"],
    **{name: ["--quantize", name] for name in ("int4", "int8", "fp8", "none")},
    "kv-int8": ["--kv-cache", "int8"],
}
PLAIN, QUANTIZED = ["default", "f16", "cpu", "int4", "int8", "fp8"], ["default", "cpu", "none"]
ALL = [*PLAIN, "kv-int8"]
DECOMPRESSED = ["--features", "decompressed-attention"]
# The geometry, its layers, how it is stored, the formats and any more options.
ROWS = {
    "qwen2": ("qwen2.5-7b", 2, "bfloat16", PLAIN),
    "qwen3": ("qwen3-4b", 6, "bfloat16", ALL),
    "llama": ("llama-3.2-1b", 12, "bfloat16", PLAIN),
    "mistral": ("mistral-7b", 3, "bfloat16", PLAIN),
    "phi3": ("phi-3-mini", 7, "bfloat16", PLAIN),
    "qwen3-moe": ("qwen3-30b-a3b", 1, "bfloat16", ALL),
    "deepseek": ("deepseek-v2-lite", 2, "bfloat16", PLAIN),
    "deepseek-decompressed": ("deepseek-v2-lite", 2, "bfloat16", ALL, *DECOMPRESSED),
    "glm": ("glm-4.7-flash", 2, "bfloat16", PLAIN),
    "minicpm3": ("minicpm3-4b", 12, "bfloat16", PLAIN),
    "qwen3.5": ("qwen3.5-0.8b", 24, "bfloat16", ALL),
    "qwen3-next": ("qwen3-next-80b-a3b", 4, "bfloat16", PLAIN),
    "qwen3-f16": ("qwen3-4b", 6, "float16", PLAIN),
    "qwen3-f32": ("qwen3-4b", 2, "float32", PLAIN),
    "qwen3-lora": ("qwen3-4b", 6, "bfloat16", PLAIN, "--adapter", "adapter"),
    **{f"qwen3-{x}": ("qwen3-4b", 18, x, QUANTIZED) for x in ("awq", "gptq", "gptq-act-order", "ct-w4a16")},
    **{f"qwen3-{x}": ("qwen3-4b", 12, x, QUANTIZED) for x in ("fp8-block", "ct-fp8-channel")},
    **{f"qwen3-moe-{x}": ("qwen3-30b-a3b", 2, x, QUANTIZED) for x in ("awq", "gptq", "fp8-block")},
}
TINY = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 320, "max_position_embeddings": 1024}


def published_shapes(tensors):
    """transformers stacks a layer's experts. Published checkpoints hold each one's three matrices."""
    for name, tensor in tensors.items():
        if stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            (count, rows, columns), parts = tensor.shape, stacked[2].split("_")
            names = (f"{stacked[1]}.{i}.{part}_proj.weight" for i in range(count) for part in parts)
            yield from ((name, (rows // len(parts), columns)) for name in names)
        else:
            yield name, tuple(tensor.shape)


def make_checkpoint(name, layers, stored, tiny):
    """And an adapter of rank 16. In a process of its own, because a command's peak memory starts at its parent's."""
    import quantizers
    import torch
    from checkpoints import edit_json
    from random_models import GEOMETRIES, begin_checkpoint, random_pool
    from safetensors.torch import save_file

    geometry = GEOMETRIES[name] | {"num_hidden_layers": layers}
    if geometry["model_type"] == "qwen3_next":
        geometry["num_experts"] = 64  # of 512, which take 3 GB in each layer
    if tiny:
        geometry |= TINY | {"num_hidden_layers": min(layers, 4), "num_attention_heads": 4, "num_key_value_heads": 4}
        geometry |= {"moe_intermediate_size": 256}
    recipe, tensors, factors = quantizers.SCHEMES.get(stored), {}, {}
    pool = random_pool().to(recipe.dtype if recipe else getattr(torch, stored))

    def random(*shape):
        count = torch.Size(shape).numel()
        return (pool[:count].clone() if count < len(pool) else pool.repeat(count // len(pool) + 1)[:count]).view(shape)

    @cache
    def packed(shape):
        return quantizers.pack(recipe, *quantizers.round_weight(random(*shape).float(), recipe)[:4])

    for key, shape in published_shapes(begin_checkpoint(Path("checkpoint"), geometry)):
        projection, module = key.endswith("_proj.weight"), key.removesuffix("weight")
        if recipe and projection:
            tensors |= {
                module + part: x.clone(memory_format=torch.contiguous_format) for part, x in packed(shape).items()
            }
        else:
            tensors[key] = random(*shape) + 1 if "norm" in key else random(*shape)
        if projection:
            factors[f"base_model.model.{module}lora_A.weight"] = random(16, shape[1]).float()
            factors[f"base_model.model.{module}lora_B.weight"] = random(shape[0], 16).float()
    if "lm_head.weight" in tensors:
        tensors["lm_head.weight"].neg_()  # or it would be the embedding, and be written once
    save_file(tensors, "checkpoint/model.safetensors")
    if recipe:
        edit_json(Path("checkpoint/config.json"), quantization_config=quantizers.settings(recipe))
    Path("adapter").mkdir()
    save_file(factors, "adapter/adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def best(command, runs):
    """The least seconds, the peak bytes of memory and the bytes written."""
    results = []
    for _ in range(runs):
        seconds, _, peak = timed(command, "out")
        results.append((seconds, peak, size("out")))
        shutil.rmtree("out")
    return min(results)


def row(name, runs, tiny):
    geometry, layers, stored, formats, *options = ROWS[name]
    with ProcessPoolExecutor(1) as child:
        child.submit(make_checkpoint, geometry, layers, stored, tiny).result()
    cells, peaks = dict.fromkeys(FORMATS, ""), []
    given = size("checkpoint")
    rate = given / best(["cp", "-r", "checkpoint", "{out}"], runs + 1)[0]
    for form in formats:
        seconds, peak, written = best(export("checkpoint", *options, *FORMATS[form]), runs)
        cells[form] = f"{seconds:.1f} ({seconds * rate / max(given, written):.1f})"
        peaks += [peak] * (form != "kv-int8")  # which loads the model to run it
    print("|", " | ".join([name, f"{given / 1e9:.1f}", *cells.values(), f"{max(peaks) / 1e6:.0f}"]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=ROWS)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="narrow models, to time what does not depend on the size")
    given = parser.parse_args()
    Path(given.folder).mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    print("|", " | ".join(["Seconds (times cp)", "GB", *FORMATS, "Most MB"]), "|")
    for name in given.rows:
        with tempfile.TemporaryDirectory(dir=given.folder) as work:
            os.chdir(work)
            row(name, given.runs, given.tiny)
