"""What MODEL may be: folders as people save them, folders that hold something else, and hub ids."""

import json
import shutil
from functools import partial

import pytest
from checkpoints import edit_json, edit_tensors
from folders import INDEX, SHARDS, SINGLE, contents, exported, package, refusal, split
from mock_hub import NAME, Hub
from processes import command, linux_only, obey_permissions, terminal, use_hub

import mobius

CASE = "qwen3-128"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 269060552\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_json_as_editors_save_it(model, out, clean, encoding, newline):
    split(model)
    for name in ("config.json", "generation_config.json", INDEX):
        (model / name).write_text((model / name).read_text(), encoding, newline=newline)
    assert exported(model, out) == clean


@pytest.mark.parametrize("name", ["my model (v2) [final]", "模型 модель 🙂", "-x", "a'b\"$HOME*"])
def test_any_folder_name(model, tmp_path, clean, name, monkeypatch):
    model.rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    mobius.export(name, f"{name} out")
    assert package(tmp_path / f"{name} out") == clean


def test_home_folder(model, out, clean, monkeypatch):
    monkeypatch.setenv("HOME", str(model.parent))
    assert exported("~/model/", out) == clean


@linux_only
def test_read_only_source(model, out, clean):
    before = contents(model)
    for path in (*model.iterdir(), model):
        path.chmod(0o555)
    assert command("export", model, out, faults=[obey_permissions]).code == 0
    assert (package(out), contents(model)) == (clean, before)
    assert all(path.stat().st_mode & 0o200 for path in (out, *out.iterdir()))


@linux_only
def test_unreadable_weights(model, out):
    (model / SINGLE).chmod(0)
    result = command("export", model, out, faults=[obey_permissions])
    assert result.code == 1 and "Permission denied" in result.stderr and SINGLE in result.stderr


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'{\r\n  "a": 1,\r\n  "b" 2\r\n}', "line 3, column 7"),
        (b'{\n  "_name_or_path": "caf\xe9"\n}', "line 2: the text is not UTF-8"),
        (b"", "line 1, column 1"),
        (b"[]", "does not hold a JSON object"),
        (b'{"a": ' + b"9" * 5000 + b"}", "thousands of digits"),
        (LFS.encode(), "Git LFS pointer"),
    ],
    ids=["syntax", "latin-1", "empty", "list", "long number", "lfs"],
)
def test_bad_json_is_named(model, out, name, content, said):
    (model / name).write_bytes(content)
    text = refusal(model, out)
    assert str(model / name) in text and said in text


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", SINGLE, INDEX])
def test_a_dangling_link_is_not_taken_for_an_absent_file(model, out, name):
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to("../../blobs/0123")
    assert f"{name} is a link to a file that is not there" in refusal(model, out)


@pytest.mark.parametrize(
    ("files", "keep_config", "said"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], False, "folder with --adapter"),
        (["adapter_config.json", "adapter_model.safetensors"], True, "only a PEFT adapter"),
        (["tiny-Q4_K_M.gguf"], False, "GGUF weights"),
        (["tiny-Q4_K_M.gguf"], True, "GGUF weights"),
        (["pytorch_model.bin"], True, "only pickled weights"),
        (["pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"], True, "only pickled weights"),
        (["consolidated.00.pth", "params.json"], False, "only pickled weights"),
        (["model.onnx"], False, "an ONNX model"),
        ([*SHARDS, "pytorch_model.bin"], True, "shards without their index"),
        (["training_args.bin"], True, f"has no {SINGLE} or {INDEX}."),
        ([], False, "has no config.json."),
    ],
)
def test_other_formats(model, out, files, keep_config, said):
    for name in [SINGLE] if keep_config else [SINGLE, "config.json"]:
        (model / name).unlink()
    for name in files:
        (model / name).write_text("{}")
    assert said in refusal(model, out)


def test_other_formats_are_not_blamed_when_the_weights_are_there(model, out):
    (model / "pytorch_model.bin").touch()
    (model / "config.json").unlink()
    assert "has no config.json." in refusal(model, out)


def test_an_adapter_beside_the_weights_is_not_dropped(model, out, clean):
    (model / "adapter_config.json").write_text("{}")
    assert exported(model, out) == clean
    (model / "adapter_model.safetensors").touch()
    assert "PEFT adapter beside its weights" in refusal(model, out)


def test_vision_model(model, out):
    config = json.loads((model / "config.json").read_text())
    vision = {"model_type": "qwen2_5_vl", "text_config": config, "vision_config": {"depth": 2}}
    (model / "config.json").write_text(json.dumps(vision))
    assert "vision model" in refusal(model, out)


def test_a_training_run_points_to_its_checkpoints(model, out, tmp_path):
    (tmp_path / "run").mkdir()
    model.rename(tmp_path / "run" / "checkpoint-500")
    assert f"Pass '{tmp_path / 'run' / 'checkpoint-500'}'" in refusal(tmp_path / "run", out)


def test_a_file_or_a_revision_of_a_folder(model, out):
    (model / "tiny.gguf").touch()
    assert "is a GGUF file" in refusal(model / "tiny.gguf", out)
    assert "Pass a folder" in refusal(model / SINGLE, out)
    assert "--revision applies to a hub id" in refusal(model, out, revision="main")


@pytest.mark.parametrize("name", ["", "./nothing", "a/b/c", "~no-such-user/model"])
def test_a_path_that_is_not_there(name, out):
    with pytest.raises(mobius.MobiusError, match="There is no folder"):
        mobius.export(name, out)


# Hub ids


@pytest.fixture
def hub():
    server = Hub()
    yield server
    server.stop()


@pytest.fixture
def export(hub, out, tmp_path):
    """`mobius export` of an id on the mock hub, with an empty cache."""

    def run(*options, name=NAME, faults=(), **env):
        home = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "HF_TOKEN": ""}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        env = {"HF_ENDPOINT": hub.url, **home, **quiet, **env}
        hub.requests.clear()
        return command("export", name, out, *options, faults=[partial(use_hub, hub.url), *faults], env=env)

    return run


def weights_sent(hub, model):
    """The share of the weights' bytes that the hub sent."""
    sizes = {path.name: path.stat().st_size for path in model.glob("*.safetensors")}
    return sum(hub.sent().get(name, 0) for name in sizes) / sum(sizes.values())


def test_only_the_needed_files_are_fetched_and_only_once(hub, export, model, out, clean, tmp_path):
    split(model)
    needed = {path.name for path in model.iterdir()}
    for name in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "modeling_tiny.py"):
        (model / name).write_text("not needed")
    commit = hub.publish(model)
    result = export("--json")
    assert (result.code, result.stderr, json.loads(result.stdout)["revision"]) == (0, "", commit)
    assert package(out) == clean
    assert (
        json.loads((out / "mobius.json").read_text())["source"].items() >= {"model": NAME, "revision": commit}.items()
    )
    asked = [path.rpartition("/")[2] for _, path, _ in hub.requests if "/resolve/" in path]
    assert asked[0] == "config.json" and set(asked) == needed

    assert export().code == 0
    assert len(hub.requests) == 1  # which commit the branch is at

    entry = tmp_path / "hf" / "hub" / "models--org--tiny"
    snapshot = entry / "snapshots" / commit
    assert f"Pass '{snapshot}'" in refusal(entry, out)
    assert all((snapshot / name).is_symlink() for name in SHARDS)
    assert exported(snapshot, tmp_path / "from the snapshot") == clean


def test_a_refusal_from_the_config_fetches_nothing_else(hub, export, model, out):
    edit_json(model / "config.json", model_type="gpt2")
    hub.publish(model)
    assert export().code == 2
    assert list(hub.sent()) == ["config.json"] and not out.exists()


def test_a_refusal_from_the_headers_downloads_no_weights(hub, export, model):
    edit_tensors(model, lambda tensors: tensors.pop("model.norm.weight"))
    hub.publish(model)
    result = export()
    assert result.code == 2 and "model.norm.weight is missing" in result.stderr
    assert weights_sent(hub, model) < 0.3


def test_a_dry_run_reads_only_headers_and_does_not_fool_a_later_offline_run(hub, export, model, out):
    hub.publish(model)
    result = export("--dry-run", faults=[terminal])
    assert (result.code, result.stderr) == (0, "")
    assert 0 < weights_sent(hub, model) < 0.3
    result = export(HF_HUB_OFFLINE="1")
    assert result.code == 1 and "HF_HUB_OFFLINE" in result.stderr
    assert not out.exists()


def test_revision(hub, export, model, out, clean):
    first = hub.publish(model, "v1")
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"].mul_(2))
    hub.publish(model)
    for options, is_first in ((["--revision", "v1"], True), ([], False), (["--revision", first], True)):
        assert export(*options).code == 0
        assert (package(out) == clean) == is_first


def test_a_terminal_shows_the_download_of_the_weights_only(hub, export, model):
    hub.publish(model)
    shown = export(faults=[terminal]).stderr
    titles = {line.partition(":")[0].rpartition("/")[2] for line in shown.splitlines() if line.strip()}
    assert titles == {SINGLE, "Writing"}


@pytest.mark.parametrize("listing", [True, False], ids=["cached by mobius", "cached by transformers"])
def test_a_cached_model_needs_no_network(hub, export, model, out, clean, tmp_path, listing):
    hub.publish(model)
    assert export().code == 0
    if not listing:
        shutil.rmtree(tmp_path / "hf" / "hub" / "models--org--tiny" / "trees")
    for offline in ("1", "0"):
        shutil.rmtree(out)
        result = export(HF_HUB_OFFLINE=offline)
        assert (result.code, result.stderr, hub.requests, package(out)) == (0, "", [], clean)
        hub.stop()


def test_a_file_that_the_cache_lacks_is_not_taken_for_absent(hub, export, model, out, tmp_path):
    commit = hub.publish(model)
    assert export().code == 0
    before = contents(out)
    (tmp_path / "hf" / "hub" / "models--org--tiny" / "snapshots" / commit / "generation_config.json").unlink()
    assert export(HF_HUB_OFFLINE="1").code == 1
    assert contents(out) == before


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("gated", "is a gated model"),
        ("misspelt", "Check the spelling"),
        ("bad revision", "has no such revision"),
        ("no network", "Check the network"),
        ("hub down", "Check the network"),
        ("a login page", "Check the network"),
        ("offline", "HF_HUB_OFFLINE"),
    ],
)
def test_a_model_that_cannot_be_had(hub, export, model, tmp_path, trouble, said):
    hub.publish(model)
    hub.gated, hub.status = trouble == "gated", {"hub down": 503, "a login page": 200}.get(trouble)
    if trouble == "no network":
        hub.stop()
    options = ["--revision", "nope"] if trouble == "bad revision" else []
    name = "org/tinny" if trouble == "misspelt" else NAME
    result = export(*options, name=name, HF_HUB_OFFLINE=str(int(trouble == "offline")))
    assert result.code == 1 and said in result.stderr
    assert result.stderr.startswith("Error: ") and len(result.stderr.splitlines()) == 2
    assert {path.name for path in tmp_path.iterdir()} <= {"model", "hf"}


def test_a_repository_of_another_format(hub, export, tmp_path):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "tiny.gguf").write_text("GGUF")
    hub.publish(tmp_path / "gguf")
    result = export()
    assert (result.code, hub.sent()) == (2, {})
    assert result.stderr.startswith(f"Error: {NAME} has no config.json: it holds GGUF weights.")


def test_a_download_that_breaks_off(hub, export, model, out, clean):
    hub.publish(model)
    hub.drops[SINGLE] = 1000
    result = export()
    assert result.code == 1 and result.stderr.startswith(f"Error: Could not get {NAME}") and not out.exists()
    hub.drops[SINGLE] = 1
    result = export()
    assert (result.code, result.stderr, package(out), hub.drops[SINGLE]) == (0, "", clean, 0)
