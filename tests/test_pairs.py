"""Options that are each fine can be wrong together. Every pair of them generates matching output, or is refused.

`python tests/test_pairs.py` prints the table of docs/support.md, with benchmarks/ on PYTHONPATH.
"""

import itertools
import json
import random
from functools import cache
from pathlib import Path

import pytest
import torch
from checkpoints import BASE, CASES, edit_json, edit_tensors, make_checkpoint
from quantizers import prequantize
from safetensors.torch import save_file
from traces import SEQUENCES, graph_trace, load_reference, reference_trace, regrets

import mobius
from mobius.exporter.options import Options
from mobius.exporter.preflight import preflight
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.generators import open_engine
from mobius.exporter.runtime.lowering import lower_package

FAMILIES = ["qwen2-64", "qwen3-128", "llama-biases", "mistral", "phi3-partial-rotary", "qwen2-moe", "qwen3-moe"]
FAMILIES += ["deepseek-v2-groups", "deepseek-v3", "glm4-moe-lite", "minicpm3", "qwen3.5", "qwen3.5-moe", "qwen3-next"]
FEATURES = {"dynamic": (), "paged": ("paged-attention",), "decompressed": ("paged-attention", "decompressed-attention")}
FACTORS = {
    "family": FAMILIES,
    "cache": list(FEATURES),
    "ep": ["cuda", "cpu"],
    "dtype": ["bf16", "f16", "f32"],
    "quantize": [None, "none", "int4", "int8", "fp8"],
    "kv_cache": [None, "int8", "fp8"],
    "checkpoint": [None, "fp8-block", "awq", "gptq", "ct-w4a16"],
    "window": [False, True],
    "adapter": [False, True],
}


def config(family, window):
    keys = {"use_sliding_window": window, "sliding_window": 7 if window else None, "max_window_layers": 1}
    if family == "qwen3.5-moe":
        keys |= {"model_type": "qwen3_5_moe_text", "stacked": False}
    return {**CASES[family], **keys, "moe_intermediate_size": 128, "intermediate_size": 256}


def options(choice):
    return {"features": FEATURES[choice["cache"]], **{k: choice[k] for k in ("ep", "dtype", "quantize", "kv_cache")}}


@cache
def accepted(items):
    choice = dict(items)
    values = BASE | config(choice["family"], choice["window"])
    try:
        return bool(preflight(values, Options(**options(choice)), [], bool(choice["checkpoint"])))
    except mobius.Refused:
        return False


def pairs(items):
    return set(itertools.combinations(items, 2))


@cache
def choices():
    """Accepted choices that hold every pair that any can, and then one for each pair that preflight always refuses."""
    draw, levels = random.Random(0), [[(name, value) for value in values] for name, values in FACTORS.items()]
    left = {pair for a, b in itertools.combinations(levels, 2) for pair in itertools.product(a, b)}
    good, bad = [], {}
    for pair in sorted(left, key=str, reverse=True):
        if pair in left:
            tries = [tuple((dict(map(draw.choice, levels)) | dict(pair)).items()) for _ in range(400)]
            if found := list(itertools.islice(filter(accepted, tries), 30)):
                good.append(max(found, key=lambda items: len(pairs(items) & left)))
                left -= pairs(good[-1])
            else:
                bad[pair] = tries[0]
    return good, {pair: items for pair, items in bad.items() if pair in left}


def label(items):
    return "-".join(name if value is True else str(value) for name, value in items if value)


def prepare(choice, folder):
    """A checkpoint, any adapter, and a plain checkpoint of the weights that the two stand for."""
    source = plain = make_checkpoint(folder / "in", on_grid=True, **config(choice["family"], choice["window"]))
    if choice["checkpoint"]:
        source, plain = prequantize(source, folder, choice["checkpoint"])
    if not choice["adapter"]:
        return source, None, plain
    name, adapter = "model.layers.1.self_attn.o_proj", folder / "adapter"
    weight = load_reference(plain).get_submodule(name).weight
    a, b = torch.randn(4, weight.shape[1]) / 8, torch.randn(len(weight), 4) / 2
    adapter.mkdir()
    save_file(
        {f"base_model.model.{name}.lora_{x}.weight": y for x, y in (("A", a), ("B", b))},
        adapter / "adapter_model.safetensors",
    )
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    # An unquantized source gives up what the adapter adds, so that the merged weight is on the grid again.
    if source == plain:
        source = make_checkpoint(folder / "less", on_grid=True, **config(choice["family"], choice["window"]))
    changed, sign = (plain, 1) if choice["checkpoint"] else (source, -1)
    edit_tensors(changed, lambda x: x.update({f"{name}.weight": x[f"{name}.weight"].float() + sign * b @ a}))
    return source, adapter, plain


def check(items, folder, on_gpu):
    choice, package = dict(items), folder / "out"
    source, adapter, plain = prepare(choice, folder)
    mobius.export(source, package, adapter=adapter, **options(choice))
    if choice["ep"] == "cuda" and not on_gpu:
        (package := folder / "lowered").mkdir()
        lower_package(folder / "out", package)
    model = load_reference(plain)
    exact = reference_trace(model)["logits"]
    error = ((graph_trace(package)["logits"] - exact).norm(dim=1) / exact.norm(dim=1)).median()
    # The weights are exact in every format. An 8-bit cache is not, nor the int8 activations of the CPU's kernels.
    rounds = choice["kv_cache"] or (not on_gpu and (choice["quantize"] or choice["checkpoint"]))
    print(f"error {error:.4f}")
    assert error < (0.1 if rounds else 0.03)
    prompt, pool = SEQUENCES[0][:250].tolist(), {"engine": {"dynamic_batching": {"num_blocks": 16}}}
    [reply] = open_engine(package, {} if choice["cache"] == "dynamic" else pool).generate([prompt], Sampling(12, 12))
    assert len(reply) == 12
    assert regrets(model, prompt, reply).median() == 0


@pytest.mark.parametrize("items", choices()[0], ids=label)
def test_an_accepted_choice_generates_matching_output(items, tmp_path):
    check(items, tmp_path, on_gpu=False)


@pytest.mark.cuda
@pytest.mark.parametrize("items", [items for items in choices()[0] if ("ep", "cuda") in items], ids=label)
def test_an_accepted_choice_generates_matching_output_on_cuda(items, tmp_path):
    check(items, tmp_path, on_gpu=True)


@pytest.mark.parametrize("items", choices()[1].values(), ids=label)
def test_every_other_pair_is_refused_by_preflight(items, tmp_path):
    choice, source = dict(items), tmp_path / "in"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(BASE | config(choice["family"], choice["window"])))
    edit_json(source / "config.json", quantization_config=choice["checkpoint"] and {"quant_method": "awq"})
    with pytest.raises(mobius.Refused) as caught:
        mobius.export(source, tmp_path / "out", **options(choice))
    assert "safetensors" not in str(caught.value)  # it never looked for the weights


def support_table():
    def name(factor, value):
        if factor in ("family", "cache"):
            return (
                f"`{CASES[value]['model_type'].removesuffix('_text')}`" if factor == "family" else f"the {value} graph"
            )
        plain = {"checkpoint": "a quantized checkpoint", "window": "a sliding window"}
        return plain.get(factor) or f"`--{factor.replace('_', '-')} {value}`"

    rows = {}
    for first, second in sorted(
        choices()[1], key=lambda pair: [list(FACTORS).index(x[0]) for x in pair[::-1]] + [str(pair)]
    ):
        rows.setdefault(name(*second), {})[name(*first)] = None
    return "\n".join(
        ["| This | is refused with |", "|---|---|", *(f"| {a} | {', '.join(b)} |" for a, b in rows.items())]
    )


def test_the_docs_have_the_table_that_these_rules_give():
    assert support_table() in (Path(__file__).parents[1] / "docs/support.md").read_text()


if __name__ == "__main__":
    print(support_table())
