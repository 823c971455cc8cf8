"""Checkpoints rearranged on disk, and packages compared."""

import hashlib
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import mobius

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def copy(case, name, tmp_path):
    return shutil.copytree(case(name), tmp_path / "model")


def contents(folder, skip=()):
    """A digest of each file under a folder."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in skip)
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def package(out):
    """Leaves out mobius.json, which names the source."""
    return contents(out, skip=["mobius.json"])


def exported(model, out, **options):
    mobius.export(model, out, **options)
    return package(out)


def refusal(model, out, **options):
    """The text of a refusal, which must create nothing."""
    before = sorted(out.parent.iterdir())
    with pytest.raises(mobius.Refused) as caught:
        mobius.export(model, out, **options)
    assert sorted(out.parent.iterdir()) == before
    assert all(problem.cause and problem.fix for problem in caught.value.problems)
    return str(caught.value)


def split(folder, names=SHARDS):
    """Deal model.safetensors' tensors out to shards. Returns the index's weight map."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    (folder / SINGLE).unlink()
    places = {name: names[i % len(names)] for i, name in enumerate(sorted(tensors))}
    for shard in names:
        (folder / shard).parent.mkdir(exist_ok=True)
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard, {"format": "pt"})
    write_index(folder, places)
    return places


def write_index(folder, places):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))


def edit_shard(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def write_shard(path, header, size=0):
    """A safetensors file with any header, and `size` bytes of zeros that take no room on disk."""
    text = header if isinstance(header, bytes) else json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
