"""Each tensor is used or refused by name, and the index decides which files are read."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import edit_tensors
from folders import INDEX, SHARDS, SINGLE, copy, edit_shard, exported, refusal, split, write_index, write_shard
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from traces import errors, graph_trace, load_reference, reference_trace

import mobius
from mobius.components.dtypes import bits
from mobius.exporter import writer
from mobius.exporter.checkpoint import MAX_LISTED, Account, Checkpoint
from mobius.exporter.source import Source

CASE = "qwen2-16"
UP, NORM, BIAS = "model.layers.1.mlp.up_proj.weight", "model.norm.weight", "model.layers.0.self_attn.k_proj.bias"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def replace(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})


def add(name):
    return lambda tensors: tensors.update({name: torch.ones(8)})


HEADER_FAULTS = {
    "missing": (lambda tensors: tensors.pop(UP), f"{UP} is missing"),
    "missing bias": (lambda tensors: tensors.pop(BIAS), f"{BIAS} is missing"),
    "extra bias": (add("model.layers.0.self_attn.o_proj.bias"), "o_proj.bias has no place"),
    "extra layer": (add("model.layers.2.input_layernorm.weight"), "layers.2.input_layernorm.weight has no place"),
    "unmerged LoRA": (add("model.layers.0.mlp.up_proj.lora_A.weight"), "lora_A.weight has no place"),
    "transposed": (replace(UP, torch.t), f"{UP} has shape [128, 192], but config.json implies [192, 128]"),
    "flattened": (replace(UP, torch.flatten), f"{UP} has shape [24576]"),
    "empty": (replace(UP, lambda x: x[:0]), f"{UP} has shape [0, 128]"),
    "scalar": (replace(NORM, lambda x: x[0]), f"{NORM} has shape []"),
    "int8": (replace(UP, lambda x: x.to(torch.int8)), f"{UP} is stored as I8"),
    "int16": (replace(UP, lambda x: x.view(torch.int16)), f"{UP} is stored as I16"),
    "fp8": (replace(UP, lambda x: x.to(torch.float8_e4m3fn)), f"{UP} is stored as F8_E4M3"),
    "twice": (add("norm.weight"), "are the same tensor"),
}


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("fault", HEADER_FAULTS)
def test_a_wrong_tensor_is_refused_by_name(model, out, fault, dry_run):
    change, said = HEADER_FAULTS[fault]
    edit_tensors(model, change)
    assert said in refusal(model, out, dry_run=dry_run)


def test_wrong_tensors_are_listed_together_but_not_by_the_thousand(model, out):
    edit_tensors(model, lambda tensors: (tensors.pop(UP), add("extra")(tensors)))
    assert refusal(model, out).count("Tensor ") == 2
    edit_tensors(model, lambda tensors: [add(f"extra.{i}")(tensors) for i in range(100)])
    text = refusal(model, out)
    assert text.count("Tensor ") == MAX_LISTED and "More tensors are wrong" in text


def test_only_whole_names_are_ignorable(model):
    checkpoint = Checkpoint(Source.locate(model))
    Account(checkpoint).close([r"layers\.0\..*", r"layers\.1\..*", r"[a-z_]+\.weight"])
    with pytest.raises(mobius.Refused, match=NORM):
        Account(checkpoint).close([r"layers\..*", r"lm_head\.weight", r"embed_tokens\.weight", "norm"])


@pytest.mark.parametrize("name", [UP, NORM, BIAS, "model.embed_tokens.weight", "lm_head.weight"])
@pytest.mark.parametrize(
    ("value", "options", "said"),
    [
        (torch.nan, {}, "NaN or infinite"),
        (-torch.inf, {"ep": "cpu"}, "NaN or infinite"),
        (-65536.0, {"dtype": "f16"}, "65536, which overflows f16"),
    ],
)
def test_a_bad_value_aborts_the_export(model, out, name, value, options, said):
    edit_tensors(model, lambda tensors: tensors[name].view(-1)[-1:].fill_(value))
    with pytest.raises(mobius.MobiusError, match=f"Tensor {name} holds {said}") as caught:
        mobius.export(model, out, **options)
    assert caught.value.exit_code == 1
    assert list(out.parent.iterdir()) == [model]


RENAMES = {
    "bare": lambda name: name.removeprefix("model."),
    "torch.compile": lambda name: f"_orig_mod.{name}",
    "compiled layers": lambda name: name.replace(".mlp.", "._orig_mod.mlp."),
    "DistributedDataParallel": lambda name: f"module.{name}",
    "FSDP": lambda name: "_fsdp_wrapped_module." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    "peft": lambda name: f"base_model.model.{name}",
    "language_model first": lambda name: f"language_model.{name}",
    "language_model second": lambda name: name.replace("model.", "model.language_model."),
}


@pytest.mark.parametrize("kind", RENAMES)
def test_usual_prefixes(model, out, clean, kind):
    edit_tensors(model, lambda tensors: tensors.update({RENAMES[kind](x): tensors.pop(x) for x in list(tensors)}))
    assert exported(model, out) == clean


def test_saved_rope_buffers_and_tensors_in_a_wider_type(model, out, clean):
    edit_tensors(model, add("model.layers.0.self_attn.rotary_emb.inv_freq"))
    edit_tensors(model, replace(NORM, torch.Tensor.float))
    edit_tensors(model, replace("model.layers.0.self_attn.k_proj.weight", torch.Tensor.float))
    assert exported(model, out) == clean


@pytest.mark.parametrize(("stored", "auto"), [(torch.float16, "f16"), (torch.float32, "bf16")])
def test_the_tensors_give_the_default_type(model, out, stored, auto):
    edit_tensors(model, lambda tensors: tensors.update({name: x.to(stored) for name, x in tensors.items()}))
    assert mobius.export(model, out, dry_run=True).dtype == auto
    mobius.export(model, out, ep="cpu")
    assert max(errors(graph_trace(out), reference_trace(load_reference(model))).values()) < 2e-5


# Shards


def test_shards_as_transformers_saves_them_over_one_another(model, out, clean):
    """Each way round, save_pretrained() leaves a part of the earlier save behind."""
    right, stale = load_reference(model, "bf16"), load_reference(model, "bf16")
    stale.model.norm.weight.data = stale.model.norm.weight * 2
    stale.save_pretrained(model)
    right.save_pretrained(model, max_shard_size="100KB")
    assert "which transformers prefers" in mobius.export(model, out, dry_run=True).notes[0]
    assert exported(model, out) == clean

    stale.save_pretrained(model, max_shard_size="100KB")
    right.save_pretrained(model)
    assert (model / INDEX).exists()
    assert exported(model, out) == clean


@pytest.mark.parametrize("names", [("b 权重.weights", "parts/a[1].safetensors"), (SINGLE,), (SINGLE, "more")], ids=str)
def test_the_index_decides_which_files_are_read(model, out, clean, names):
    split(model, names)
    for stray in (*SHARDS, "consolidated.safetensors", "pytorch_model.bin"):
        save_file({NORM: torch.zeros(128)}, model / stray)
    assert exported(model, out) == clean


@pytest.mark.parametrize("index", [0, 1])
def test_the_index_decides_between_two_copies(model, out, clean, index):
    name = next(name for name, shard in split(model).items() if shard != SHARDS[index])
    edit_shard(model / SHARDS[index], add(name))
    assert exported(model, out) == clean


def test_a_tensor_that_the_index_leaves_out(model, out, clean):
    places = split(model)
    other = SHARDS[places.pop(UP) == SHARDS[0]]
    write_index(model, places)
    assert exported(model, out) == clean  # as in transformers
    edit_shard(model / other, add(UP))
    assert f"{UP} in {SHARDS[0]} and {UP} in {SHARDS[1]} are the same tensor" in refusal(model, out)


def test_a_listed_head_that_its_shard_lacks_is_not_taken_for_tied(case, tmp_path, out):
    model = copy(case, "qwen2-64", tmp_path)
    write_index(model, {**split(model), "lm_head.weight": SHARDS[1]})
    assert f"'lm_head.weight' is not in {SHARDS[1]}" in refusal(model, out)


def test_a_missing_shard(model, out):
    split(model)
    (model / SHARDS[1]).unlink()
    assert f"{SHARDS[1]} is missing" in refusal(model, out)


@pytest.mark.parametrize("places", [None, [], {}, {NORM: 1}, {NORM: None}, {NORM: [SINGLE]}], ids=str)
def test_an_index_without_a_map(model, out, places):
    write_index(model, places)
    assert "no weight_map" in refusal(model, out)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: data[:-1], "is truncated: it has"),
        (lambda data: data[:100], "is truncated: it ends in its header"),
        (lambda data: data[:3], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>Sign in</html>", "is not a safetensors file"),
        (lambda data: bytes(len(data)), "is not a safetensors file"),
    ],
)
def test_a_damaged_file_is_named(model, out, damage, said):
    (model / SINGLE).write_bytes(damage((model / SINGLE).read_bytes()))
    assert f"{SINGLE} {said}" in refusal(model, out)


@pytest.mark.parametrize("how", ["overwritten", "replaced", "truncated", "deleted"])
def test_a_shard_that_changes_during_the_export(model, out, monkeypatch, how):
    path, write_model = model / SINGLE, writer.write_model
    os.utime(path, (0, 0))
    other = path.read_bytes()[:-64] + bytes(64)

    def change_then_write(*arguments):
        if how == "replaced":
            (model / "next").write_bytes(other)
            shutil.copystat(path, model / "next")
            (model / "next").replace(path)
        elif how == "deleted":
            path.unlink()
        else:
            path.write_bytes(other if how == "overwritten" else other[:5000])
        write_model(*arguments)

    monkeypatch.setattr(writer, "write_model", change_then_write)
    with pytest.raises(mobius.MobiusError, match="No such file" if how == "deleted" else "changed during the export"):
        mobius.export(model, out)
    assert list(out.parent.iterdir()) == [model]


def test_values_that_were_read_do_not_follow_a_later_change(model):
    values = Checkpoint(Source.locate(model)).entries["norm.weight"].weight().read(slice(0, 1), slice(0, 128))
    with (model / SINGLE).open("r+b") as file:
        file.write(bytes((model / SINGLE).stat().st_size))
    assert values.min() >= 0.5


# The reader against the safetensors library

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8]
SPECS = st.lists(st.tuples(st.sampled_from(TYPES), st.lists(st.integers(1, 23), min_size=1, max_size=3)), min_size=1)


@seeded
@given(SPECS.map(lambda specs: specs[:6]), st.integers(0, 4100), st.data())
def test_any_region_of_any_file_is_read_bit_for_bit(specs, padding, data):
    """The padding puts the tensors at every alignment, and across the edges of pages."""
    random = torch.Generator().manual_seed(padding)
    tensors = {f"t{i}": (torch.randn(shape, generator=random) * 9).to(kind) for i, (kind, shape) in enumerate(specs)}
    saved = save(tensors)
    end = 8 + int.from_bytes(saved[:8], "little")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SINGLE).write_bytes((end - 8 + padding).to_bytes(8, "little") + saved[8:end] + b" " * padding)
        with Path(folder, SINGLE).open("ab") as file:
            file.write(saved[end:])
        entries = Checkpoint(Source.locate(folder)).entries
        assert {name: entry.shape for name, entry in entries.items()} == {name: x.shape for name, x in tensors.items()}
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                matrix = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
                ends = (st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True) for n in matrix.shape)
                region = tuple(slice(*sorted(data.draw(pair))) for pair in ends)
                found = entries[name].weight().read(*region)
                assert np.array_equal(found.astype("f4"), matrix[region].float())
                assert bits(found).tobytes() == matrix[region].contiguous().view(torch.uint8).numpy().tobytes()


SCALARS = st.none() | st.booleans() | st.integers(-2, 40) | st.sampled_from([2**64, 8.0, "F32", "F16", "BF16", "", "8"])
VALUES = SCALARS | st.lists(SCALARS | st.lists(SCALARS, max_size=1), max_size=3) | st.just({})
PAIRS = st.lists(st.sampled_from([0, 1, 2, 4, 8, 16, 24, 32]), min_size=2, max_size=2)


@settings(seeded, max_examples=400)
@given(st.sampled_from("ab"), st.sampled_from(["dtype", "shape", "data_offsets", None]), VALUES | PAIRS)
def test_a_changed_header_is_refused_or_read_as_the_library_reads_it(name, key, value):
    header = {
        "a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]},
        "b": {"dtype": "BF16", "shape": [4], "data_offsets": [16, 24]},
    }
    header[name] = {**header[name], key: value} if key else value
    with tempfile.TemporaryDirectory() as folder:
        write_shard(Path(folder, SINGLE), header, 24)
        try:
            with safe_open(Path(folder, SINGLE), "pt") as file:
                theirs = {x: (file.get_slice(x).get_dtype(), tuple(file.get_slice(x).get_shape())) for x in header}
        except SafetensorError:
            theirs = None
        try:
            checkpoint = Checkpoint(Source.locate(folder))
            ours = {name: (entry.dtype, entry.shape) for name, entry in checkpoint.entries.items()}
            account = Account(checkpoint)
            for name, (_, shape) in ours.items():
                account.take(name, shape)
            account.close([])
        except mobius.Refused:
            ours = None
    assert ours == theirs, json.dumps(header)
