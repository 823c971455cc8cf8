"""The exported graphs against transformers, on CPU."""

import re
import shutil

import pytest
import torch
from checkpoints import CASES, edit_json, edit_tensors, rope
from traces import DTYPES, SEQUENCES, errors, graph_trace, load_reference, reference_trace, regrets

import mobius
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.generators import open_engine
from mobius.exporter.runtime.lowering import lower_package

PAGED = ["paged-attention"]
F32_BOUND = 2e-5
LOWERED_BOUND = 2e-4  # a few entries of the RoPE tables round the other way


def worst(package, checkpoint, tables="f32"):
    """A CUDA package has the checkpoint's weights, but rounded RoPE `tables` and centred norms. Round those alike."""

    def rounded(table):
        if table.is_complex():
            return torch.complex(rounded(table.real), rounded(table.imag))
        return table.to(DTYPES[tables]).float()

    model = load_reference(checkpoint)
    for norm in model.modules():
        if (
            re.fullmatch(r"Qwen3(_5|Next).*RMSNorm", type(norm).__name__)
            and norm is not model.model.layers[0].input_layernorm
        ):
            norm.weight.data = rounded(norm.weight.data + 1) - 1
    model.model.rotary_emb.register_forward_hook(
        lambda _, __, out: tuple(map(rounded, out)) if isinstance(out, tuple) else rounded(out)
    )
    return max(errors(graph_trace(package), reference_trace(model)).values())


def lowered(checkpoint, folder, **options):
    mobius.export(checkpoint, folder / "cuda", **options)
    (folder / "lowered").mkdir()
    lower_package(folder / "cuda", folder / "lowered")
    return folder / "lowered"


@pytest.mark.parametrize("features", [PAGED, []], ids=["paged", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_cpu_package_matches_logits_and_cache(case, name, features, tmp_path):
    mobius.export(case(name), tmp_path, features=features, ep="cpu")
    assert worst(tmp_path, case(name)) < F32_BOUND


@pytest.mark.parametrize(("features", "dtype"), [(PAGED, "bf16"), (PAGED, "f16"), ([], "f16")], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_cuda_package_matches_when_lowered(case, name, features, dtype, tmp_path):
    assert worst(lowered(case(name), tmp_path, features=features, dtype=dtype), case(name), dtype) < LOWERED_BOUND


@pytest.mark.parametrize("features", [PAGED, []], ids=["paged", "dynamic"])
@pytest.mark.parametrize("name", ["qwen2-64", "qwen3-128"])
def test_f16_on_cpu_is_as_close_as_transformers(case, name, features, tmp_path):
    mobius.export(case(name), tmp_path, features=features, ep="cpu", dtype="f16")
    exact = reference_trace(load_reference(case(name)))
    theirs = errors(reference_trace(load_reference(case(name), "f16")), exact)
    assert all(error <= 1.25 * theirs[part] for part, error in errors(graph_trace(tmp_path), exact).items())


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "glm4-moe-lite", "minicpm3"])
def test_decompressed_paged_attention(case, name, tmp_path):
    latent = mobius.export(case(name), tmp_path, features=PAGED, ep="cpu", dry_run=True)
    wide = mobius.export(case(name), tmp_path, features=[*PAGED, "decompressed-attention"], ep="cpu")
    assert worst(tmp_path, case(name)) < F32_BOUND
    layers = CASES[name].get("num_hidden_layers", 2)
    assert wide.cache_bytes_per_token == layers * 2 * 4 * 64 * 4
    assert latent.cache_bytes_per_token == (layers + layers % 2) * (64 + 16) * 4


@pytest.mark.parametrize("name", ["qwen3-64", "mistral"])
def test_small_blocks(case, name, tmp_path):
    mobius.export(case(name), tmp_path, features=PAGED, ep="cpu", block_size=16)
    assert worst(tmp_path, case(name)) < F32_BOUND


def test_a_layer_of_two_attention_nodes_matches_when_lowered(case, tmp_path):
    package = lowered(case("mistral-page-window"), tmp_path, features=PAGED, block_size=32)
    assert worst(package, case("mistral-page-window"), "bf16") < LOWERED_BOUND


@pytest.mark.parametrize("features", [PAGED, []], ids=["paged", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_engine_generates_the_greedy_tokens(case, name, features, tmp_path):
    mobius.export(case(name), tmp_path, features=features, ep="cpu")
    prompts = [SEQUENCES[0][:250].tolist(), SEQUENCES[1].tolist(), SEQUENCES[2].tolist()]
    replies = open_engine(tmp_path).generate(prompts, Sampling(12))
    model = load_reference(case(name))
    assert sum(map(len, replies)) >= 24
    for prompt, reply in zip(prompts, replies, strict=True):
        assert regrets(model, prompt, reply).sum() < 1e-4


def swap_k_and_v(folder):
    def swap(tensors):
        k, v = (f"model.layers.1.self_attn.{x}_proj.weight" for x in "kv")
        tensors[k], tensors[v] = tensors[v], tensors[k]

    edit_tensors(folder, swap)


def flatten(name, value):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors[f"model.layers.1.{name}"].fill_(value))


FAULTS = {
    "wrong theta": ("qwen3-16", lambda folder: edit_json(folder / "config.json", **rope("default", rope_theta=1e4))),
    "swapped K and V": ("llama-128", swap_k_and_v),
    "no K bias": ("qwen2-64", flatten("self_attn.k_proj.bias", 0)),
    "no Q norm weight": ("qwen3-64", flatten("self_attn.q_norm.weight", 1)),
    "window one too wide": ("mistral", lambda folder: edit_json(folder / "config.json", sliding_window=8)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_bounds_catch(fault, case, tmp_path):
    name, plant = FAULTS[fault]
    plant(faulty := shutil.copytree(case(name), tmp_path / "faulty"))
    package = lowered(faulty, tmp_path, features=PAGED, dtype="bf16")
    found = errors(graph_trace(package), reference_trace(load_reference(case(name))))
    assert found["logits"] > 0.04  # past every bound here, and twice the bf16 bound on a GPU
