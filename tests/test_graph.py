"""What the graph is made of, and that stock runtimes take it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime_genai as og
import pytest
import torch
from checkpoints import CASES, edit_json, edit_tensors, make_checkpoint
from onnx.reference import ReferenceEvaluator
from onnxruntime import InferenceSession
from onnxruntime.capi._pybind_state import NotImplemented as NoKernel
from onnxruntime.capi._pybind_state import get_all_operator_schema
from random_models import GEOMETRIES, hollow_checkpoint
from traces import SEQUENCES, load_reference, regrets
from transformers import AutoTokenizer

import mobius

PAGED = ["paged-attention"]
NORM = "SkipSimplifiedLayerNormalization"


def exported(checkpoint, folder, **options):
    mobius.export(checkpoint, folder, **options)
    return onnx.load(folder / "model.onnx", load_external_data=False).graph


@pytest.mark.parametrize(("name", "bias"), [("qwen3-64", []), ("llama-128", []), ("qwen2-64", ["Add"])])
def test_a_cuda_layer_is_the_eight_fused_nodes(case, name, bias, tmp_path):
    graph = exported(case(name), tmp_path, features=PAGED)
    layer = [node for node in graph.node if node.name.startswith("layers.1.")]
    assert [x.op_type for x in layer] == [
        NORM,
        "MatMul",
        *bias,
        "PagedAttention",
        "MatMul",
        NORM,
        "MatMul",
        "SwiGLU",
        "MatMul",
    ]
    from_metadata = {"attention_metadata"}
    for node in graph.node[: list(graph.node).index(layer[0])]:
        if node.op_type != "PagedAttention" and from_metadata & set(node.input):
            from_metadata.update(node.output)
    assert layer[2 + len(bias)].input[16] in from_metadata
    assert graph.node[-1].output[0] == "logits"
    pruned = [node.output[0] for node in graph.node if "logits_indices" in node.input]
    assert layer[-4].input[:2] == pruned  # the last MLP sees only the rows that need logits
    session = json.loads((tmp_path / "genai_config.json").read_text())["model"]["decoder"]["session_options"]
    assert session["provider_options"] == [{"cuda": {"enable_cuda_graph": "1"}}]


@pytest.mark.parametrize("features", [PAGED, []], ids=["paged", "dynamic"])
def test_every_cuda_node_fits_its_schema(case, features, tmp_path):
    """The CPU runs never show ONNX Runtime the CUDA-only nodes themselves."""
    schemas = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    schemas = {(schema.domain, schema.name): schema for schema in schemas if schema.since_version <= 22}
    for name in CASES:
        for node in exported(case(name), tmp_path, features=features).node:
            schema = schemas[node.domain, node.op_type]
            assert schema.min_input <= len(node.input) <= schema.max_input, node.name
            assert schema.min_output <= len(node.output) <= schema.max_output, node.name
            assert {key for key, x in schema.attributes.items() if x.required} <= {x.name for x in node.attribute}
            assert all(int(schema.attributes[x.name].type) == x.type for x in node.attribute), node.name


@pytest.mark.parametrize("block_size", [32, 256])
@pytest.mark.parametrize("name", CASES)
def test_a_cuda_graph_passes_the_runtimes_shape_inference(case, name, block_size, tmp_path):
    """That comes before the search for kernels, which is as far as a CPU gets."""
    mobius.export(case(name), tmp_path, features=PAGED, block_size=block_size)
    with pytest.raises(NoKernel, match="Could not find an implementation"):
        InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("new", "split"),
    [([8], True), ([3, 3], True), ([8] * 2, True), ([1, 1], False), ([9], False), ([3, 1], False), ([8] * 3, False)],
)
def test_a_small_even_step_reaches_attention_token_by_token(new, split, tmp_path):
    """With 8 K/V heads, the limit is 16 tokens."""
    source = make_checkpoint(tmp_path / "source", "qwen3", head_dim=128, num_attention_heads=8, num_key_value_heads=8)
    graph = exported(source, tmp_path / "out", features=PAGED)
    node = next(node for node in graph.node if node.op_type == "PagedAttention")
    past, table = 100 * np.arange(1, len(new) + 1), np.arange(3 * len(new)).reshape(-1, 3)
    layout = {"cumulative_sequence_lengths": np.cumsum([0, *new]), "past_sequence_lengths": past, "block_table": table}
    layout["attention_metadata"] = [max(new), 768, 1]
    feed = {name: np.int32(x) for name, x in layout.items()} | {"input_ids": np.zeros(sum(new), np.int64)}
    model = ir.load(tmp_path / "out" / "model.onnx")
    model.graph = ir.convenience.extract(model.graph, list(feed), [node.input[i] for i in (5, 6, 7, 16)])
    expected = list(layout.values())
    if split:
        positions = [first + i for first, count in zip(past, new, strict=True) for i in range(count)]
        expected = [range(sum(new) + 1), positions, table.repeat(new, axis=0), [1, 768, 1]]
    found = ReferenceEvaluator(ir.to_proto(model)).run(None, feed)
    assert [x.tolist() for x in found] == [np.array(x).tolist() for x in expected]


@pytest.mark.parametrize(("length", "windows"), [(256, []), (257, [256, 256])])
def test_a_window_that_no_request_can_outgrow_is_left_out(case, length, windows, tmp_path):
    graph = exported(case("mistral-page-window"), tmp_path, features=PAGED, context_length=length)
    assert [x.i for node in graph.node for x in node.attribute if x.name == "local_window_size"] == windows
    options = {"features": PAGED, "context_length": length, "dry_run": True}
    notes = mobius.export(case("mistral-page-window"), tmp_path / "dry", **options).notes
    assert any("--context-length 256" in note for note in notes) == bool(windows)


@pytest.mark.parametrize(("bound", "inside"), [(1, True), (256, True), (257, False), (0, False)])
def test_only_a_step_known_to_lie_inside_the_window_goes_without_it(case, bound, inside, tmp_path):
    mobius.export(case("mistral-page-window"), tmp_path, features=PAGED, dtype="f16", block_size=32)
    model = ir.load(tmp_path / "model.onnx")
    nodes = [node for node in model.graph if node.op_type == "PagedAttention"][:2]
    assert [node.attributes.get_int("local_window_size") for node in nodes] == [256, None]
    qkv, rows = nodes[0].inputs[0].producer().inputs[0], np.arange(6, dtype=np.float16).reshape(3, 2)
    feed = {qkv.name: rows, "attention_metadata": np.int32([3, bound, 0])}
    model.graph = ir.convenience.extract(model.graph, list(feed), [node.inputs[0] for node in nodes])
    found = [x.tolist() for x in ReferenceEvaluator(ir.to_proto(model)).run(None, feed)]
    assert found == ([[], rows.tolist()] if inside else [rows.tolist(), []])


@pytest.mark.parametrize(
    ("name", "config", "options", "block", "nodes", "noted"),
    [
        ("mistral-7b", {}, {}, 256, 2, False),
        ("phi-3-mini", {}, {}, 128, 2, True),
        ("phi-3-mini", {}, {"block_size": 256}, 256, 1, True),
        ("phi-3-mini", {}, {"gpu_memory": "24GB"}, 256, 1, True),
        ("phi-3-mini", {}, {"context_length": 2047}, 256, 1, False),
        ("phi-3-mini", {}, {"ep": "cpu"}, 256, 0, False),
        ("phi-3-mini", {"head_dim": 64}, {}, 256, 1, True),
        ("phi-3-mini", {"sliding_window": 1023}, {}, 256, 1, True),
    ],
)
def test_a_second_node_and_smaller_blocks_come_only_where_they_gain(
    name, config, options, block, nodes, noted, tmp_path
):
    small = {"num_hidden_layers": 1, "vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "head_dim": 96}
    source = hollow_checkpoint(tmp_path / "source", GEOMETRIES[name] | small | config)
    notes = mobius.export(source, out := tmp_path / "out", features=PAGED, **options).notes
    assert json.loads((out / "genai_config.json").read_text())["engine"]["dynamic_batching"]["block_size"] == block
    assert sum(node.op_type == "PagedAttention" for node in ir.load(out / "model.onnx").graph) == nodes
    assert ["--context-length" in note for note in notes] == [True] * noted


@pytest.mark.parametrize(
    ("kv_cache", "block_size", "noted"), [(None, 64, False), ("int8", 64, True), ("int8", 1024, False)]
)
def test_an_8_bit_cache_needs_blocks_of_128_and_takes_a_window(kv_cache, block_size, noted, tmp_path):
    source = hollow_checkpoint(tmp_path / "source", GEOMETRIES["mistral-7b"] | {"head_dim": 256})
    options = {"features": PAGED, "kv_cache": kv_cache, "block_size": block_size, "dry_run": True}
    notes = mobius.export(source, tmp_path / "out", **options).notes
    assert ["Blocks under 128" in note for note in notes] == [True] * noted


def test_experts_are_one_node_and_the_latent_cache_is_narrow(case, tmp_path):
    graph = exported(case("deepseek-v3"), tmp_path, features=PAGED)
    assert [node.op_type for node in graph.node].count("MoE") == 1
    assert [x.s for node in graph.node for x in node.attribute if x.name == "kv_cache_layout"] == [b"LATENT"] * 2
    source = hollow_checkpoint(tmp_path.with_name("glm"), GEOMETRIES["glm-4.7-flash"] | {"num_hidden_layers": 4})
    assert mobius.export(source, tmp_path, features=PAGED, dry_run=True).cache_bytes_per_token == 4 * 576 * 2


def test_prediction_layers_are_left_out_knowingly(case, tmp_path):
    source = shutil.copytree(case("deepseek-v3"), tmp_path / "source")
    assert not any("prediction" in note for note in mobius.export(source, tmp_path / "plain").notes)
    edit_tensors(source, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(4, 4)}))
    assert "next-token-prediction layers are left out" in mobius.export(source, tmp_path / "out").notes[0]
    assert (tmp_path / "out/model.onnx.data").read_bytes() == (tmp_path / "plain/model.onnx.data").read_bytes()
    edit_json(source / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(mobius.Refused, match=r"model\.layers\.2\.eh_proj\.weight"):
        mobius.export(source, tmp_path / "out")


def test_a_real_last_layer_is_not_taken_for_a_prediction_layer(case, tmp_path):
    source = shutil.copytree(case("deepseek-v3"), tmp_path / "source")
    edit_json(source / "config.json", num_hidden_layers=1)
    with pytest.raises(mobius.Refused, match=r"model\.layers\.1\..* has no place"):
        mobius.export(source, tmp_path / "out")


@pytest.mark.parametrize("ep", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["qwen2-64", "qwen3-128", "qwen3.5"])
def test_the_generator_serves_a_dynamic_batch(case, name, ep, tmp_path):
    mobius.export(case(name), tmp_path, ep=ep, dtype="f16" if ep == "cuda" else "auto")
    model, prompts = og.Model(str(tmp_path)), [SEQUENCES[0][:20].tolist(), SEQUENCES[1][:9].tolist()]
    pad = json.loads((tmp_path / "genai_config.json").read_text())["model"]["pad_token_id"]
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(batch_size=2, max_length=64)
    generator = og.Generator(model, parameters)
    generator.append_tokens(np.array([prompt + [pad] * (20 - len(prompt)) for prompt in prompts], np.int32))
    steps = []
    for _ in range(6):
        generator.generate_next_token()
        steps.append(generator.get_next_tokens().tolist())
    for prompt, reply in zip(prompts, zip(*steps, strict=True), strict=True):
        assert regrets(load_reference(case(name)), prompt, list(reply)).max() < (0.01 if ep == "cuda" else 1e-4)


def test_the_onnx_genai_runtime_serves_a_dynamic_package(case, tmp_path):
    mobius.export(case("qwen3-64"), tmp_path, ep="cpu", runtime="onnx-genai")
    script = """
import sys, onnx_genai
print(list(onnx_genai.Engine.from_dir(sys.argv[1]).generate("Hello there", max_tokens=8, temperature=0).token_ids))
"""
    reply = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path]).splitlines()[-1])
    prompt = AutoTokenizer.from_pretrained(case("qwen3-64")).encode("Hello there")
    assert len(reply) == 8
    assert regrets(load_reference(case("qwen3-64")), prompt, reply).max() < 1e-4
