"""The CUDA kernels against fp32 transformers. The bound is 1.25 times transformers' own error at the same dtype."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import pytest
import torch
from checkpoints import CASES, make_checkpoint
from random_models import EOS, GEOMETRIES
from traces import SEQUENCES, errors, firmly_routed, graph_trace, load_reference, reference_trace, regrets

import mobius
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.generators import open_engine

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("dtype", ["f16", "bf16"])]
PAGED = ["paged-attention"]


@pytest.fixture(params=["cudnn", "no-cudnn"])
def cudnn(request, monkeypatch):
    """Without cuDNN, Hopper takes the kernels that Ampere uses."""
    if request.param == "no-cudnn":
        monkeypatch.setenv("ORT_ENABLE_CUDNN_FLASH_ATTENTION", "0")
    return request.param == "cudnn"


@cache
def references(checkpoint, dtype, firm=False):
    """Some sequences, and their traces in fp32 and in `dtype`."""
    model = load_reference(checkpoint, device="cuda")
    sequences = firmly_routed(model, noise=5e-3) if firm else SEQUENCES
    rounded = reference_trace(load_reference(checkpoint, dtype, "cuda"), sequences)
    return sequences, reference_trace(model, sequences), rounded


def logit_noise(checkpoint, dtype):
    """The most that `dtype` moves a logit in transformers."""
    _, exact, rounded = references(checkpoint, dtype)
    return (rounded["logits"] - exact["logits"]).abs().max()


def check_error(checkpoint, dtype, package):
    """Returns the package's trace and the bounds.

    A rounding can send a token to another expert. In bf16 that happens to dozens, on both sides of the comparison. In
    f16 it happens to none or one, by luck, and that one outweighs all other errors: so there no routing is a near tie.
    A recurrent state holds only the last few tokens, so with experts in bf16 it is luck too, and is left to f16.
    """
    sequences, exact, rounded = references(checkpoint, dtype, firm=dtype == "f16")
    trace, theirs = graph_trace(package, sequences), errors(rounded, exact)
    if dtype == "bf16" and "num_experts" in (checkpoint / "config.json").read_text():
        trace = {part: x for part, x in trace.items() if part not in ("convolutions", "memories")}
    ratios = {part: round(error / theirs[part], 3) for part, error in errors(trace, exact).items()}
    print("error over transformers' own:", ratios)
    assert max(ratios.values()) <= 1.25, ratios
    return trace, {part: 1.25 * error for part, error in theirs.items()}


def check_engine(checkpoint, dtype, package):
    """Graph capture is on. A token that is not the reference's best must be within the dtype's noise of it."""
    prompts = [SEQUENCES[0][:250].tolist(), SEQUENCES[1].tolist(), SEQUENCES[2].tolist()]
    overlay = {"engine": {"dynamic_batching": {"num_blocks": 64}}} if package.name == "paged" else {}
    replies = open_engine(package, overlay).generate(prompts, Sampling(16))
    noise = logit_noise(checkpoint, dtype)
    model = load_reference(checkpoint, device="cuda")
    found = [regret for p, reply in zip(prompts, replies, strict=True) for regret in regrets(model, p, reply).tolist()]
    assert len(found) >= 32
    assert max(found) <= noise
    assert found.count(0) >= 0.85 * len(found)


@pytest.mark.parametrize("name", CASES)
def test_paged_and_dynamic_match(case, name, dtype, cudnn, tmp_path):
    traces = {}
    for kind, features in (("paged", PAGED), ("dynamic", [])):
        mobius.export(case(name), tmp_path / kind, features=features, dtype=dtype)
        traces[kind], bounds = check_error(case(name), dtype, tmp_path / kind)
        check_engine(case(name), dtype, tmp_path / kind)
    assert all(error <= bounds[part] for part, error in errors(traces["paged"], traces["dynamic"]).items())


@pytest.mark.parametrize("block_size", [16, 128, 1024])
@pytest.mark.parametrize("name", ["qwen2-64", "qwen3-128", "mistral", "mistral-page-window"])
def test_other_block_sizes(case, name, block_size, dtype, cudnn, tmp_path):
    mobius.export(case(name), tmp_path / "paged", features=PAGED, dtype=dtype, block_size=block_size)
    check_error(case(name), dtype, tmp_path / "paged")
    check_engine(case(name), dtype, tmp_path / "paged")


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "glm4-moe-lite", "minicpm3"])
def test_decompressed_paged_attention(case, name, dtype, cudnn, tmp_path):
    mobius.export(case(name), tmp_path / "paged", features=[*PAGED, "decompressed-attention"], dtype=dtype)
    check_error(case(name), dtype, tmp_path / "paged")
    check_engine(case(name), dtype, tmp_path / "paged")


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "glm-4.7-flash", "qwen3-30b-a3b", "qwen2.5-7b", "qwen3.5-27b"])
def test_one_layer_at_a_true_geometry(name, dtype, tmp_path):
    """Kernels dispatch differently here than at toy sizes."""
    one_layer = {"num_hidden_layers": 1, "vocab_size": 320, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    if "3.5" in name:
        one_layer |= {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "mlp_layer_types": None,
        }
    with torch.device("cuda"):
        checkpoint = make_checkpoint(tmp_path / "checkpoint", **GEOMETRIES[name] | one_layer)
    for kind, features in (("paged", PAGED), ("dynamic", [])):
        mobius.export(checkpoint, tmp_path / kind, features=features, dtype=dtype, context_length=1024)
        check_error(checkpoint, dtype, tmp_path / kind)
    check_engine(checkpoint, dtype, tmp_path / "paged")


@pytest.mark.parametrize(("window", "head_dim", "block_size"), [(128, 64, 16), (2047, 96, None), (2048, 128, None)])
def test_replies_outgrow_a_window(window, head_dim, block_size, dtype, cudnn, tmp_path):
    """Captured steps inside it go without it. Replies start there and leave, alone or beside one that is past it."""
    config = {"head_dim": head_dim, "sliding_window": window, "max_position_embeddings": 4096}
    source = make_checkpoint(tmp_path / "source", "mistral", **config)
    mobius.export(source, tmp_path / "out", features=PAGED, dtype=dtype, block_size=block_size)
    engine = open_engine(tmp_path / "out", {"engine": {"dynamic_batching": {"num_blocks": 256}}})
    tokens = torch.randint(0, 256, (3 * window,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [tokens[: window - 20], tokens[-window // 2 + 20 :], tokens[window : 2 * window + 50]]
    replies = engine.generate(prompts[:1], Sampling(600, 600))
    replies += engine.generate(prompts[1:2], Sampling(60, 60)) + engine.generate(prompts[1:], Sampling(60, 60))
    noise = logit_noise(source, dtype)

    def gaps(**change):
        model = load_reference(source, device="cuda", **change)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, ends, -torch.inf))
        return torch.cat([regrets(model, prompts[i], reply) for i, reply in zip((0, 1, 1, 2), replies, strict=True)])

    ends = torch.tensor([EOS], device="cuda")  # which a minimum length rules out
    worst, without = gaps().max(), gaps(sliding_window=None).max()
    print(f"worst gap {worst:.3f}, noise {noise:.3f}, with no window {without:.3f}")
    assert worst <= noise < without


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("name", ["window-late-layers", "window-layer-types"])
@pytest.mark.parametrize(("window", "block_size"), [(256, 32), (2048, None)])
def test_layers_of_one_and_two_attention_nodes_mix(name, window, block_size, quantize, dtype, tmp_path):
    config = {"head_dim": 128, "sliding_window": window, "max_position_embeddings": 4096}
    source = make_checkpoint(tmp_path / "source", on_grid=bool(quantize), **CASES[name] | config)
    mobius.export(source, tmp_path / "paged", features=PAGED, dtype=dtype, quantize=quantize, block_size=block_size)
    check_error(source, dtype, tmp_path / "paged")
    check_engine(source, dtype, tmp_path / "paged")


def test_experts_are_as_right_when_run_leaves_them_untuned(case, dtype, tmp_path, monkeypatch):
    """The runtime reads the switch once in a process."""
    monkeypatch.setenv("ORT_FORCE_DETERMINISTIC_MOE", "1")
    mobius.export(case("qwen3-moe"), tmp_path / "paged", features=PAGED, dtype=dtype)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        fresh.submit(check_engine, case("qwen3-moe"), dtype, tmp_path / "paged").result()


@pytest.mark.parametrize(("family", "window"), [("qwen3", None), ("mistral", None), ("mistral", 2048)])
def test_drafts_reach_the_kernel_that_decodes(family, window, dtype, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    config = {"head_dim": 128, "sliding_window": window, "max_position_embeddings": 4096}
    mobius.export(make_checkpoint(tmp_path / "in", family, **config), tmp_path / "out", features=PAGED, dtype=dtype)
    engine, used = open_engine(tmp_path / "out", {"engine": {"dynamic_batching": {"num_blocks": 64}}}), []
    request = engine.submit(SEQUENCES[0].tolist(), Sampling(40))
    for drafts in ([], [], [1] * 7, [1] * 4):
        if drafts:
            engine.propose(request, drafts)
        engine.step()
        used.append(kernels(capfd))
    assert used[1] and used[1] == used[2] == used[3], used
    assert any("CUDNN" in kernel for kernel in used[1]) == (torch.cuda.get_device_capability() >= (9, 0)), used


def kernels(capfd):
    return {line.rpartition("SdpaKernel=")[2] for line in capfd.readouterr().out.splitlines() if "SdpaKernel" in line}


def test_the_switch_really_turns_cudnn_off(case, dtype, cudnn, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    mobius.export(case("qwen2-128"), tmp_path, features=PAGED, dtype=dtype)
    graph_trace(tmp_path)
    used = kernels(capfd)
    assert used
    assert any("CUDNN" in kernel for kernel in used) == (cudnn and torch.cuda.get_device_capability() >= (9, 0)), used
