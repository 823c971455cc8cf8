"""Hostile sizes and paths are refused within bounded memory, and an export's own memory does not grow."""

import itertools
import json
import math
import os
import shutil

import pytest
from checkpoints import edit_json
from folders import INDEX, SHARDS, SINGLE, copy, exported, refusal, split, write_index, write_shard
from processes import command, linux_only, measured
from random_models import GEOMETRIES, hollow_checkpoint

from mobius.exporter.checkpoint import MAX_SHARDS, MAX_TENSORS, Checkpoint
from mobius.exporter.jsonfile import BYTES_PER_ITEM, MAX_BYTES, MAX_DEPTH
from mobius.exporter.source import Source

pytestmark = linux_only
CASE = "llama-64"
MAX_ITEMS = MAX_BYTES // BYTES_PER_ITEM


@pytest.fixture
def model(case, tmp_path):
    yield copy(case, CASE, tmp_path)
    shutil.rmtree(tmp_path)  # pytest would keep the large files


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def sparse_header(model):
    (model / SINGLE).write_bytes((1 << 39).to_bytes(8, "little") + b"{")
    os.truncate(model / SINGLE, 1 << 40)


def write_shards(model, shards, tensors, listed, metadata="", name="{}.{}"):
    """`tensors` empty ones in each shard, of which the index lists the first `listed`."""
    (model / SINGLE).unlink()
    for i in range(shards):
        info = '":{"dtype":"BF16","shape":[0,7168],"data_offsets":[0,0]}'
        header = ",".join(f'"{name.format(i, j)}{info}' for j in range(tensors))
        write_shard(model / f"{i}.safetensors", f'{{"__metadata__":{{"a":"{metadata}"}},{header}}}'.encode())
    write_index(model, {name.format(i, j): f"{i}.safetensors" for i in range(shards) for j in range(listed)})


def config(text):
    return lambda model: (model / "config.json").write_text(text(), "utf-8")


def index(count, place):
    return lambda model: write_index(model, {f"layers.{i}.mlp.up_proj.weight": place(i) for i in range(count)})


HOSTILE = {
    "a config of 1 TB": (lambda model: os.truncate(model / "config.json", 1 << 40), "limit of 27 MiB"),
    "millions of lists": (config(lambda: '{"a":[' + "[]," * (MAX_BYTES // 4) + "0]}"), "keys and values"),
    "endless nesting": (config(lambda: '{"a":' + "[" * 500_000), "levels of nesting"),
    "the most nested objects": (
        config(lambda: '{"a":[' + ",".join(['{"a":' * 40 + "0" + "}" * 40] * (MAX_ITEMS // 82)) + "]}"),
        "levels of nesting",
    ),
    "the widest text": (
        config(lambda: f'{{"a":"\U0001f642{"x" * (MAX_BYTES - 200)}","b":{nested(40)}}}'),
        "levels of nesting",
    ),
    "a header of 500 GB": (sparse_header, "header of model.safetensors is over the limit of 27 MiB"),
    "many large headers": (lambda model: write_shards(model, 3, 1, 1, "x" * (17 << 20)), "48 MiB of headers"),
    "too many shards": (index(MAX_SHARDS + 1, "{}.safetensors".format), "2,048 files"),
    "too many listed tensors": (index(MAX_TENSORS + 1, lambda i: SINGLE), "320,000 tensors"),
    "too many unlisted tensors": (lambda model: write_shards(model, 5, MAX_TENSORS // 5 + 1, 1), "320,000 tensors"),
    "a billion layers": (lambda model: edit_json(model / "config.json", num_hidden_layers=10**9), "to 1,024"),
    "a trillion positions": (
        lambda model: edit_json(model / "config.json", max_position_embeddings=10**12),
        "to 16,777,216",
    ),
    "the largest sizes": (
        lambda model: edit_json(model / "config.json", num_hidden_layers=1024, vocab_size=1 << 22, hidden_size=1 << 16),
        "config.json implies",
    ),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_refused_within_300_mb(model, out, kind):
    make, said = HOSTILE[kind]
    make(model)
    result = measured("export", model, out)
    assert result["code"] == 2 and said in result["stderr"] and len(result["stderr"]) < 5000
    assert result["peak_mb"] < 300


def test_the_limits_are_above_the_largest_real_models(model):
    write_shards(model, 163, 860, 860, name="model.layers.{}.mlp.experts.{}.gate_proj.weight_scale_inv")
    assert len(Checkpoint(Source.locate(model)).entries) > 140_000


def test_nesting_up_to_the_limit(model, out):
    edit_json(model / "config.json", notes=nested(MAX_DEPTH - 1))
    exported(model, out)
    edit_json(model / "config.json", notes=nested(MAX_DEPTH))
    assert "levels of nesting" in refusal(model, out)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", INDEX, SHARDS[0]])
def test_a_pipe_does_not_hang_the_export(model, out, name):
    split(model)
    (model / name).unlink()
    os.mkfifo(model / name)
    result = command("export", model, out)
    assert result.code == 2 and f"{name} is not a regular file" in result.stderr


def test_a_huge_sparse_shard(model, out):
    os.truncate(model / SINGLE, 1 << 40)
    assert f"{SINGLE} is damaged" in refusal(model, out)


@pytest.mark.parametrize(
    "name",
    ["../other/x", "{tmp}/other/x", "sub/../../other/x", "link/x", "..\\other\\x", "C:x", "", ".", "x\0", "x" * 256],
    ids=lambda name: repr(name[:20]),
)
def test_a_shard_name_cannot_lead_out_of_the_folder(model, out, tmp_path, name):
    places = split(model, ["x"])
    for folder in (tmp_path / "other", model / "sub"):
        folder.mkdir()
    (model / "x").rename(tmp_path / "other" / "x")
    (model / "link").symlink_to(tmp_path / "other")
    write_index(model, dict.fromkeys(places, name.format(tmp=tmp_path)))
    assert "not a file's name inside the checkpoint's folder" in refusal(model, out)


@pytest.mark.parametrize("text", ["\x1b[2J", "a\nError: b", "\ud800", "x" * 100_000], ids=lambda text: repr(text[:9]))
@pytest.mark.parametrize("where", ["tensor", "type", "shard", "listed tensor"])
def test_names_from_a_checkpoint_stay_text(model, out, where, text):
    name, dtype = text if where == "tensor" else "a", text if where == "type" else "F32"
    write_shard(model / SINGLE, {name: {"dtype": dtype, "shape": [1], "data_offsets": [0, 4]}}, 4)
    write_index(model, {text if where == "listed tensor" else name: text if where == "shard" else SINGLE})
    cause, fix = refusal(model, out).split("\n")
    assert cause.isprintable() and fix.isprintable() and len(cause) < 500


def zeros(model, layers, vocabulary, hidden=1024):
    """An untied checkpoint of any size, as a sparse file."""
    sizes = {"num_hidden_layers": layers, "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": hidden}
    edit_json(model / "config.json", tie_word_embeddings=False, **sizes)
    layer = {
        **{f"self_attn.{x}_proj": [rows, hidden] for x, rows in (("q", 256), ("k", 128), ("v", 128))},
        **{f"mlp.{x}_proj": [hidden, hidden] for x in ("gate", "up", "down")},
        "self_attn.o_proj": [hidden, 256],
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {"norm": [hidden], "embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden]}
    ends = [0, *itertools.accumulate(2 * math.prod(shape) for shape in shapes.values())]
    header = {
        f"{name}.weight": {"dtype": "BF16", "shape": shape, "data_offsets": ends[i : i + 2]}
        for i, (name, shape) in enumerate(shapes.items())
    }
    write_shard(model / SINGLE, header, ends[-1])
    with (model / SINGLE).open("r+b") as file:  # the head differs from the embedding only at its very end
        file.seek(-2, os.SEEK_END)
        file.write(b"\x80\x3f")
    return ends[-1] / 1e6


def test_memory_does_not_grow_with_the_model_and_no_runtime_is_loaded(model, out):
    sizes, peaks = [], []
    for layers, vocabulary in ((2, 20_000), (24, 100_000)):
        sizes.append(zeros(model, layers, vocabulary))
        result = measured("export", model, out, "--features", "paged-attention", "--dtype", "f16")
        assert result["code"] == 0 and (out / "model.onnx.data").stat().st_size / 1e6 >= sizes[-1]
        assert not {"torch", "onnxruntime", "onnxruntime_genai"} & set(result["modules"])
        peaks.append(result["peak_mb"])
        shutil.rmtree(out)
    assert sizes[1] - sizes[0] > 450
    assert peaks[1] < 300 and peaks[1] - peaks[0] < 60


@pytest.mark.parametrize("options", [[], ["--quantize", "int4"]], ids=str)
def test_memory_with_128_experts_a_layer(options, tmp_path):
    """One layer of Qwen3-30B-A3B is 1.2 GB."""
    source = hollow_checkpoint(
        tmp_path / "in", GEOMETRIES["qwen3-30b-a3b"] | {"num_hidden_layers": 1, "vocab_size": 320}
    )
    result = measured("export", source, tmp_path / "out", "--features", "paged-attention", *options)
    assert result["code"] == 0 and (tmp_path / "out/model.onnx.data").stat().st_size > 340e6
    assert result["peak_mb"] < 300
    shutil.rmtree(tmp_path / "out")


def test_a_prediction_head_streams_too(tmp_path):
    """At this width its one layer is 0.8 GB."""
    small = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 320}
    source = hollow_checkpoint(tmp_path / "in", GEOMETRIES["qwen3.5-27b"] | small)
    result = measured("export", source, tmp_path / "out", "--features", "paged-attention", "--quantize", "int4")
    assert result["code"] == 0 and (tmp_path / "out/mtp.onnx.data").stat().st_size > 200e6
    assert result["peak_mb"] < 300
    shutil.rmtree(tmp_path / "out")
