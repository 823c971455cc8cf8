"""`mobius export`, `run` and `bench` as a user meets them, and the same export from Python."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from checkpoints import QWEN3, edit_json, edit_tensors, make_checkpoint
from click.testing import CliRunner
from commands import MOBIUS
from test_drafts import looping_checkpoint
from traces import load_reference
from transformers import AutoTokenizer

import mobius
from mobius.exporter.cli import main
from mobius.exporter.runtime.engine import Engine

PAGED = ["--features", "paged-attention"]


def invoke(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def test_the_summary_and_the_manifest_describe_the_package(case, tmp_path):
    out = tmp_path / "my package"
    summary = json.loads(invoke("export", case("qwen3-64"), out, *PAGED, "--json").stdout)
    record = json.loads((out / "mobius.json").read_text())
    names = sorted(path.name for path in out.iterdir())
    assert summary["files"] == record["files"] == names
    assert {"model.onnx", "model.onnx.data", "genai_config.json", "tokenizer.json", "mobius.json"} <= set(names)
    assert summary["size_bytes"] == sum(path.stat().st_size for path in out.iterdir())
    assert summary["cache_bytes_per_token"] == 2 * 2 * 2 * 64 * 2
    assert (summary["ep"], summary["dtype"], summary["runtime"]) == ("cuda", "bf16", "ort-genai")
    assert record["format_version"] == 1
    assert record["source"]["model"] == str(case("qwen3-64"))
    assert record["options"]["features"] == ["paged-attention"]
    text = invoke("export", case("qwen3-64"), out, *PAGED).stdout
    assert "1,024 bytes per token" in text
    assert f"mobius run '{out}'" in text
    assert f"mobius verify '{out}'" in text


@pytest.mark.parametrize(
    ("stored", "auto"), [(torch.float16, "f16"), (torch.bfloat16, "bf16"), (torch.float32, "bf16")]
)
def test_auto_follows_the_stored_type(stored, auto, tmp_path):
    source = make_checkpoint(tmp_path / "source", dtype=stored, **QWEN3)
    assert mobius.export(source, tmp_path / "out").dtype == auto
    assert mobius.export(source, tmp_path / "out", ep="cpu").dtype == "f32"


@pytest.mark.parametrize(
    ("spelled", "ep", "dtype"),
    [("fp16", "cuda", "f16"), ("float16", "cuda", "f16"), ("bfloat16", "cuda", "bf16"), ("fp32", "cpu", "f32")],
)
def test_spellings_and_repeated_features(case, spelled, ep, dtype, tmp_path):
    features = [*PAGED, "--features", "paged-attention, decompressed-attention"]
    result = invoke("export", case("minicpm3"), tmp_path, *features, "--dtype", spelled, "--ep", ep, "--json")
    summary = json.loads(result.stdout)
    assert (summary["dtype"], summary["features"]) == (dtype, ["decompressed-attention", "paged-attention"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([*PAGED, "--runtime", "onnx-genai"], "cannot serve PagedAttention"),
        (["--dtype", "f32"], "no f32 attention kernel on CUDA"),
        (["--dtype", "bf16", "--ep", "cpu"], "no bf16 attention kernel on CPU"),
        (["--dtype", "int3"], "'int3'"),
        (["--ep", "webgpu"], "'webgpu'"),
        (["--runtime", "vllm"], "'vllm'"),
        (["--features", "flash"], "'flash'"),
        (["--features", "decompressed-attention"], "no latent attention"),
        ([*PAGED, "--block-size", "100"], "power of two"),
        ([*PAGED, "--block-size", "8"], "power of two"),
        ([*PAGED, "--max-batch-size", "0"], "--max-batch-size is 0"),
        (["--block-size", "256"], "only to a paged cache"),
        (["--context-length", "-5"], "--context-length is -5"),
        (["--context-length", "5000"], "--yarn"),
        (["--yarn", "nan"], "--yarn is nan"),
        ([*PAGED, "--gpu-memory", "24"], "with its unit"),
        ([*PAGED, "--gpu-memory", "24GB", "--ep", "cpu"], "paged cache on CUDA"),
        (["--quantize", "int3"], "'int3'"),
        ([*PAGED, "--kv-cache", "int4"], "'int4'"),
        ([*PAGED, "--kv-cache", "int8", "--gpu-memory", "24GB"], "cannot predict"),
        (["--revision", "main"], "is a folder"),
    ],
)
def test_a_refusal_names_the_cause_and_creates_nothing(case, options, words, tmp_path):
    result = invoke("export", case("qwen3-64"), tmp_path / "a/out", *options)
    assert result.exit_code == 2
    assert words in result.stderr
    assert "Fix: " in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "wrong",
    [
        {"features": None},
        {"ep": None},
        {"yarn": "4"},
        {"context_length": "512"},
        {"max_batch_size": True},
        {"out": "a\0"},
        {"model": "a\0"},
    ],
    ids=str,
)
def test_python_gets_the_one_error_type_for_a_wrong_type(case, wrong, tmp_path):
    with pytest.raises(mobius.Refused, match=f"{next(iter(wrong))} cannot be"):
        mobius.export(**{"model": case("qwen3-64"), "out": tmp_path, "features": "paged-attention", **wrong})


def test_all_problems_come_at_once_and_before_the_slow_imports(case, tmp_path):
    source = shutil.copytree(case("qwen3-64"), tmp_path / "source")
    edit_json(source / "config.json", head_dim=40, hidden_act="relu", quantization_config={"quant_method": "hqq"})
    command = [sys.executable, "-X", "importtime", "-c", "from mobius.exporter.cli import main; main()", "export"]
    options = [*PAGED, "--runtime", "onnx-genai", "--dtype", "f32", "--json"]
    result = subprocess.run([*command, source, tmp_path / "out", *options], capture_output=True, text=True)
    assert result.returncode == 2
    assert len(json.loads(result.stdout)["problems"]) == result.stderr.count("Fix: ") == 5
    assert "Traceback" not in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"onnx", "onnx_ir", "onnxscript", "ml_dtypes", "transformers", "torch", "onnxruntime"}


def test_a_dry_run_writes_nothing_and_a_bad_value_exits_1(case, tmp_path):
    source = shutil.copytree(case("qwen3-64"), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    assert invoke("export", source, tmp_path / "out", "--dry-run").stdout.startswith("Would export")
    result = invoke("export", source, tmp_path / "out")
    assert result.exit_code == 1
    assert "model.norm.weight" in result.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.fixture(scope="module", params=[["paged-attention"], []], ids=["paged", "dynamic"])
def package(request, smollm2, tmp_path_factory):
    out = tmp_path_factory.mktemp("package")
    mobius.export(smollm2, out, features=request.param, ep="cpu")
    yield out
    shutil.rmtree(out)


def test_run_gives_transformers_replies_in_a_conversation(package, smollm2):
    tokenizer, model, messages = AutoTokenizer.from_pretrained(smollm2), load_reference(smollm2), []
    questions = ["What is the capital of France?", "And of Japan? 日本"]
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
    replies = [f"{message['content']}\n" for message in messages[1::2]]
    assert invoke("run", package, questions[0]).stdout == replies[0]
    assert invoke("run", package, "--max-tokens", 16, input="\n\n".join(questions)).stdout == "".join(replies)


def test_run_samples_when_asked(package):
    replies = {invoke("run", package, "Tell a story.", "--temperature", 2, "--max-tokens", 8).stdout for _ in range(2)}
    assert len(replies) == 2


def test_run_survives_other_encodings(case, tmp_path):
    mobius.export(case("qwen3-64"), tmp_path, ep="cpu")
    command = [*MOBIUS, "run", tmp_path, "--max-tokens", "40"]
    for encoding, line, code in (("cp1252", b"Hello\n", 0), ("utf-8:strict", b"caf\xe9\n", 2)):
        result = subprocess.run(
            command, input=line, capture_output=True, env=os.environ | {"PYTHONIOENCODING": encoding}
        )
        assert result.returncode == code
        assert b"?" in result.stdout if code == 0 else b"not utf-8 text" in result.stderr


def test_run_explains_what_it_cannot_do(case, tmp_path):
    assert "no genai_config.json" in invoke("run", case("qwen3-64"), "Hello").stderr
    mobius.export(case("qwen3-64"), tmp_path, ep="cpu", context_length=32)
    result = invoke("run", tmp_path, "Hello " * 20)
    assert result.exit_code == 2
    assert "--context-length" in result.stderr


def test_bench_skips_a_load_that_outgrows_the_cache(case, tmp_path):
    mobius.export(case("qwen3-64"), tmp_path, features="paged-attention", ep="cpu")
    edit_json(tmp_path / "genai_config.json", engine={"dynamic_batching": {"num_blocks": 6}})
    [report] = json.loads(invoke("bench", tmp_path, "--concurrency", "3,4", "--prompt-tokens", 250, "--json").stdout)
    assert [result["skipped"] for result in report["results"]] == [None, "more than the cache holds"]


def test_bench_compares_packages_that_mobius_did_not_write_too(case, tmp_path):
    mobius.export(case("qwen3-64"), tmp_path / "ours", features="paged-attention", ep="cpu")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu", "-c", tmp_path]
    subprocess.run([*builder, "-i", case("qwen3-64"), "-o", tmp_path / "theirs"], check=True, capture_output=True)
    options = [tmp_path / "ours", tmp_path / "theirs", "--concurrency", "1,3", "--prompt-tokens", "8,2000"]
    reports = json.loads(invoke("bench", *options, "--new-tokens", 4, "--json").stdout)
    assert [report["package"] for report in reports] == list(map(str, options[:2]))
    for report in reports:
        assert report["peak_memory_bytes"] > 10e6
        assert [bool(result["skipped"]) for result in report["results"]] == [False, True, False, True]
        for timing in (result[run] for result in report["results"][::2] for run in ("cold", "warm")):
            assert timing.pop("drafted") == 0
            assert all(x > 0 for x in timing.values())
    assert len([line for line in invoke("bench", *options).stdout.splitlines() if line[:1].isdigit()]) == 8


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    """A package with no chat template, which goes on with "abcdefghijk" for ever."""
    source = looping_checkpoint(tmp_path_factory.mktemp("looping"))
    (source / "chat_template.jinja").unlink()
    mobius.export(source, out := tmp_path_factory.mktemp("out"), features="paged-attention", ep="cpu")
    return out


def test_run_and_bench_take_a_dynamic_hybrid_package(case, tmp_path):
    for name, features in (("paged", PAGED), ("dynamic", [])):
        invoke("export", case("qwen3.5-mtp"), tmp_path / name, "--ep", "cpu", *features)
    replies = {invoke("run", tmp_path / name, "Hello", "--max-tokens", 24).stdout for name in ("paged", "dynamic")}
    assert len(replies) == 1 and replies.pop().strip()
    assert invoke("bench", tmp_path / "dynamic", "--concurrency", 2, "--prompt-tokens", 8).exit_code == 0


def test_run_reads_a_long_prompt_in_small_steps(looping, tmp_path, monkeypatch):
    shutil.copytree(looping, out := tmp_path / "out")
    batching = {"num_blocks": 16, "max_batch_size": 1024, "max_scheduled_tokens": 4096}
    edit_json(out / "genai_config.json", engine={"dynamic_batching": batching})
    step, steps = Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda self: steps.append(self) or step(self))
    assert invoke("run", out, "abcdefghijk" * 50, "--max-tokens", 1).stdout == "a\n"
    assert len(steps) == 2


def test_run_drafts_unless_told_not_to(looping, monkeypatch):
    step, steps = Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda self: steps.append(self) or step(self))
    for options, least, most in (([], 6, 15), (["--no-draft"], 44, 44)):
        steps.clear()
        assert (
            invoke("run", looping, "abcdefghijk" * 2, "--max-tokens", 44, *options).stdout == "abcdefghijk" * 4 + "\n"
        )
        assert least <= len(steps) <= most


def test_bench_drafts_on_your_own_prompts_and_says_how_much(looping, tmp_path):
    file = tmp_path / "prompts.json"
    file.write_text(json.dumps({"prompts": ["abcdefghijk" * 3, "é\nabcdefghijkabc", "abcdefghijkab"]}), "utf-8-sig")
    options = [looping, "--prompts", file, "--concurrency", "2,8"]
    [report] = json.loads(invoke("bench", *options, "--json").stdout)
    few, many = (result["warm"] for result in report["results"])
    assert few["drafted"] > 0.6 and many["drafted"] == 0
    assert many["per_token_ms"] == many["step_ms"]
    rows = invoke("bench", *options, "--no-draft").stdout.splitlines()[1:3]
    assert all("own" in row and row.endswith(" 0% / 0%") for row in rows)
    assert "Leave it out" in invoke("bench", *options, "--prompt-tokens", 8).stderr
    for text in ("Hello", '["Hello"]', '{"prompts": []}', '{"prompts": "Hello"}', '{"prompts": [""]}'):
        file.write_text(text)
        result = invoke("bench", *options)
        assert (result.exit_code, "prompts.json" in result.stderr) == (2, True)
