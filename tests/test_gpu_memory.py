"""--gpu-memory: the prediction, the pool that it sizes, and its refusals."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from random_models import GEOMETRIES, hollow_checkpoint, write_random_checkpoint

import mobius
from mobius.exporter.cli import main

PAGED = ["paged-attention"]


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    return {
        name: hollow_checkpoint(tmp_path_factory.mktemp(name), GEOMETRIES[name]) for name in ("qwen3-0.6b", "qwen3-8b")
    }


def predict(checkpoint, budget, **options):
    out = checkpoint.with_name("out")
    return mobius.export(checkpoint, out, features=PAGED, gpu_memory=budget, dry_run=True, **options).gpu_memory


@pytest.mark.parametrize("budget", [12, 24, 40, 80])
def test_every_step_of_the_arena_holds_tokens(hollow, budget):
    fit = predict(hollow["qwen3-0.6b"], f"{budget}GB")
    assert fit.total == fit.weights + fit.working + fit.cache <= budget * 1e9 == fit.budget
    assert fit.cache == fit.cache_tokens * 28 * 2 * 8 * 128 * 2
    assert fit.weights == pytest.approx(596e6 * 2, rel=0.02)
    assert fit.working < 4e9  # the runtime's own share; rounding the pools up could waste half of the budget
    assert fit.requests == {n: min(fit.cache_tokens // n, 64) for n in (2048, 8192, 40960)}


def test_a_small_need_does_not_take_the_whole_budget(hollow):
    fit = predict(hollow["qwen3-0.6b"], "80GB", context_length=2048, max_batch_size=4)
    assert fit.requests == {2048: 4}
    assert fit.total < 6e9


@pytest.mark.parametrize(("budget", "count"), [("24GB", 3), ("16GB", 1)])
def test_each_option_that_a_refusal_offers_fits(hollow, budget, count, tmp_path):
    command = ["export", str(hollow["qwen3-8b"]), str(tmp_path / "out"), "--features", *PAGED, "--gpu-memory", budget]
    refusal = CliRunner().invoke(main, command)
    assert refusal.exit_code == 2
    assert not list(tmp_path.iterdir())
    offers = re.search(r"Fix: Pass (.*) or more\.", refusal.stderr)[1].split(", or ")
    assert len(offers) == count
    for offer in offers:
        result = CliRunner().invoke(main, [*command, "--dry-run", *offer.split()])
        assert result.exit_code == 0
        assert re.search(r"weights 16\.4, working memory [\d.]+, cache [\d.]+\n.*cached tokens", result.stdout)


def test_the_pool_is_written_to_the_config(case, tmp_path):
    fit = mobius.export(case("qwen3-64"), tmp_path, features=PAGED, gpu_memory="4GiB").gpu_memory
    batching = json.loads((tmp_path / "genai_config.json").read_text())["engine"]["dynamic_batching"]
    assert fit.budget == 4 << 30
    assert batching["num_blocks"] * batching["block_size"] == fit.cache_tokens >= 64 * 1024
    assert "gpu_utilization_factor" not in batching


@pytest.mark.cuda
@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "quantize", "budgets"),
    [
        ("qwen3-0.6b", None, [12, 24, 48]),
        ("qwen3-8b", None, [32, 48, 80]),
        ("qwen3-8b", "int4", [40]),
        ("mistral-7b", None, [32]),
    ],
)
def test_the_prediction_is_within_5_percent_and_never_under(name, quantize, budgets, tmp_path):
    checkpoint = write_random_checkpoint(tmp_path / "checkpoint", GEOMETRIES[name])
    mobius.export(checkpoint, tmp_path / "out", features=PAGED, quantize=quantize)
    for budget in budgets:
        fit = predict(checkpoint, f"{budget}GB", quantize=quantize)
        used = heaviest_load(tmp_path / "out", fit.cache_tokens // 256)
        print(f"{name}, {budget} GB: predicted {fit.total / 1e9:.2f}, measured {used / 1e9:.2f}")
        assert used <= fit.total <= 1.05 * used


@pytest.mark.cuda
@pytest.mark.alone
@pytest.mark.parametrize("free", [6e9, 12e9])
def test_default_settings_serve_on_a_small_gpu(free, tmp_path):
    import torch

    mobius.export(write_random_checkpoint(tmp_path / "in", GEOMETRIES["qwen3-0.6b"]), tmp_path / "out", features=PAGED)
    taken = torch.empty(torch.cuda.mem_get_info()[0] - int(free), dtype=torch.uint8, device="cuda")
    try:
        assert 0.4 * free < heaviest_load(tmp_path / "out", 0) <= free
    finally:
        del taken
        torch.cuda.empty_cache()


def heaviest_load(package, blocks):
    """GPU memory after full prefill steps and every batch size, in a process of its own."""
    script = """
import pathlib, sys, numpy
from mobius.exporter.runtime.bench import gpu_memory
from mobius.exporter.runtime.engine import Engine, Sampling
idle, blocks, random = gpu_memory(), int(sys.argv[2]), numpy.random.default_rng(0)
budgeted = {"engine": {"dynamic_batching": {"num_blocks": blocks, "max_batch_size": 64}}}
engine = Engine(pathlib.Path(sys.argv[1]), budgeted if blocks else {})
slots = engine.capabilities.configured_max_batch_size
engine.generate([random.integers(1000, size=min(16000, engine.max_length - 10)).tolist()], Sampling(4, 4))
for batch in (batch for batch in (4, 8, 16, 32, 64) if batch < slots):
    engine.generate(random.integers(1000, size=(batch, 20)).tolist(), Sampling(2, 2))
for length in (3 + i * 192 // slots for i in range(slots)):
    engine.submit(random.integers(1000, size=30).tolist(), Sampling(length, length, temperature=0.7, top_p=0.9))
assert sum(event.finish == "length" for event in engine.run()) == slots
print(gpu_memory() - idle)
"""
    return int(subprocess.check_output([sys.executable, "-c", script, package, str(blocks)]).split()[-1])
