"""What a paged step costs on a CPU must follow the tokens in it, and not the size of the pool."""

import json
import math

import pytest
from test_parity import PAGED

import mobius
from mobius.exporter.runtime.engine import Engine, Sampling

BLOCKS = 1009  # a prime, so that it divides the size of a pool and of nothing else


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
    """ONNX Runtime adds casts of its own around f16 nodes, so this reads its profile and not our graph."""
    mobius.export(case(name), out, features=PAGED, ep="cpu", block_size=16, **options)
    profiled = {"decoder": {"session_options": {"enable_profiling": str(out / "profile")}}}
    engine = Engine(out, {"model": profiled, "engine": {"dynamic_batching": {"num_blocks": BLOCKS}}})
    engine.generate([[1, 2, 3]], Sampling(2, 2))
    del engine  # which writes the profile
    [profile] = out.glob("profile*.json")
    makers = {
        event["args"]["op_name"]
        for event in json.loads(profile.read_text())
        for output in event["args"].get("output_type_shape", [])
        for shape in output.values()
        if math.prod(shape) and math.prod(shape) % BLOCKS == 0
    }
    assert makers - {"Identity"} == {"ScatterND", "Reshape"}  # these work in place
