"""What a step costs on a CPU must not grow with the pool, nor with the whole of a long prompt.

ONNX Runtime adds nodes of its own, so these tests read the shapes in its profile, and not our graph.
"""

import json
import math

import numpy as np
import pytest
from checkpoints import CASES, EOS, make_checkpoint
from test_parity import PAGED
from traces import load_reference, regrets

import mobius
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.generators import CHUNK, open_engine
from mobius.exporter.runtime.settings import read_config

BLOCKS = 1009  # a prime, so that it divides the size of a pool and of nothing else


def profiled(package, prompts, **overlay):
    """The replies, and the op and the shape of each output that a kernel made."""
    options = {"enable_profiling": str(package / "profile")}
    engine = open_engine(package, {"model": {"decoder": {"session_options": options}}, **overlay})
    replies = engine.generate(prompts, Sampling(8, 8))
    del engine  # which writes the profile
    [profile] = package.glob("profile*.json")
    kernels = [event["args"] for event in json.loads(profile.read_text()) if "output_type_shape" in event["args"]]
    return replies, [(x["op_name"], shape) for x in kernels for y in x["output_type_shape"] for shape in y.values()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-64", {}),
        ("qwen3-64", {"dtype": "f16"}),
        ("qwen3-64", {"kv_cache": "int8"}),
        ("qwen3-64", {"dtype": "f16", "kv_cache": "int8"}),
        ("deepseek-v2-lite", {"dtype": "f16"}),
    ],
    ids=str,
)
def test_no_kernel_copies_a_pool(case, name, options, out):
    mobius.export(case(name), out, features=PAGED, ep="cpu", block_size=16, **options)
    _, outputs = profiled(out, [[1, 2, 3]], engine={"dynamic_batching": {"num_blocks": BLOCKS}})
    makers = {op for op, shape in outputs if math.prod(shape) and math.prod(shape) % BLOCKS == 0}
    assert makers - {"Identity"} == {"ScatterND", "Reshape"}  # these work in place


@pytest.mark.parametrize("name", ["qwen3-64", "mistral", "deepseek-v2-lite", "qwen3.5"])
def test_a_dynamic_package_reads_a_long_prompt_in_steps(name, tmp_path, out):
    """Beside short ones, with end tokens in it, and pad ids that are part of the text, even at its end."""
    source = make_checkpoint(tmp_path / "source", **CASES[name] | {"max_position_embeddings": 2048})
    mobius.export(source, out, ep="cpu")
    model, prompt = read_config(out)["model"], np.random.default_rng(0).integers(256, size=3 * CHUNK + 2)
    prompt[50::100], prompt[[0, CHUNK - 1, -1]] = EOS, model["pad_token_id"]
    prompts = [[5, 6, 7], prompt.tolist(), [8, 9, 10]]
    replies, outputs = profiled(out, prompts)
    assert max(shape[1] for _, shape in outputs if len(shape) == 3 and shape[2] == model["vocab_size"]) == CHUNK
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply) == 8
        assert regrets(load_reference(source), prompt, reply).max() < 1e-4
