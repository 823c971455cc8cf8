"""`mobius verify` passes right packages, catches planted faults, and explains what it cannot do."""

import codecs
import json
import shutil
import subprocess
import sys
import tempfile
import weakref

import numpy as np
import pytest
import torch
from checkpoints import CASES, EOS, LLAMA, edit_json, edit_tensors, make_checkpoint, rope
from click.testing import CliRunner
from quantizers import prequantize
from random_models import TEMPLATE
from test_lora import VOCABULARY, make_adapter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import mobius
from mobius.components.errors import MobiusError, Refused
from mobius.exporter.cli import main
from mobius.exporter.runtime import checks, session
from mobius.exporter.runtime.engine import Engine
from mobius.exporter.runtime.reference import Reference
from mobius.exporter.runtime.verify import verify

PAGED = ["paged-attention"]
KINDS = {
    "paged-f32": {"features": PAGED, "ep": "cpu"},
    "dynamic-f32": {"ep": "cpu"},
    "paged-f16": {"features": PAGED, "ep": "cpu", "dtype": "f16"},
    "cuda-paged-bf16": {"features": PAGED, "dtype": "bf16"},
    "cuda-paged-f16": {"features": PAGED, "dtype": "f16"},
    "cuda-dynamic-bf16": {"dtype": "bf16"},
}
F32, BF16 = KINDS["paged-f32"], KINDS["cuda-paged-bf16"]
CUDA_KINDS = [kind for kind in KINDS if kind.startswith("cuda")]
LOGITS = {"logits error", "KL divergence"}


def mismatches(report):
    assert report.passed == all(check.passed for check in report.checks)
    return {check.name: check for check in report.checks if not check.passed}


def run(*arguments):
    result = CliRunner().invoke(main, ["verify", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


@pytest.fixture
def exported(tmp_path):
    def export(checkpoint, **options):
        mobius.export(checkpoint, tmp_path / "out", **options)
        return tmp_path / "out"

    return export


@pytest.fixture
def source(case, tmp_path):
    """A checkpoint that the test may change."""
    return shutil.copytree(case("qwen2-64"), tmp_path / "source")


# Right packages pass


@pytest.mark.parametrize("name", CASES)
def test_every_family_passes(case, name, exported):
    """The families take turns at the kinds of package."""
    options = list(KINDS.values())[list(CASES).index(name) % len(KINDS)]
    assert not mismatches(verify(exported(case(name), **options)))


@pytest.mark.parametrize(
    ("name", "options", "where"),
    [
        ("qwen3-16", {"yarn": 4}, "boundary at 256"),
        ("qwen3.5-mtp", {"yarn": 4}, "boundary at 256"),
        ("qwen3-next", {"quantize": "int4"}, "boundary at 256"),
        ("rope-longrope", {"context_length": 1024}, "boundary at 256"),
        ("qwen3-16", {"block_size": 16, "max_batch_size": 1}, "boundary at 256"),
        ("qwen3-16", {"block_size": 512}, "boundary at 512"),
        ("qwen3-16", {"block_size": 16, "context_length": 18}, "boundary at 16"),
        ("qwen3-16", {"context_length": 256}, "within the only page"),
        ("mistral", {"context_length": 2}, "within the only page"),
        ("mistral", {"context_length": 40, "features": []}, "dynamic cache"),
    ],
)
def test_options_that_change_the_reference_or_the_text(case, name, options, where, exported):
    report = verify(exported(case(name), **F32 | options))
    assert not mismatches(report)
    assert report.checks[-1].detail.endswith(where)


def rename(tensors):
    for name in list(tensors):
        tensors[f"_orig_mod.module.{name}"] = tensors.pop(name)


def add_another_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)


@pytest.mark.parametrize("change", [rename, add_another_head])
def test_unusual_tensors_pass(source, change, exported):
    edit_tensors(source, change)
    assert not mismatches(verify(exported(source, **F32)))


def test_the_sources_sampling_and_encoding_do_not_matter(source, exported):
    settings = {
        "do_sample": True,
        "temperature": 5.0,
        "repetition_penalty": 3.0,
        "eos_token_id": list(range(0, 258, 2)),
    }
    edit_json(source / "generation_config.json", **settings)
    for path in [*source.glob("*.json"), *source.glob("*.jinja")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    report = verify(exported(source, **F32))
    assert not mismatches(report)
    assert "48 of 48" in report.checks[-1].detail


def test_the_sources_code_is_not_run(source, exported):
    (source / "own.py").write_text(f"open({str(source / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(source / "config.json", auto_map=own, attn_implementation="no-such-kernel")
    edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    assert not mismatches(verify(exported(source, **F32)))
    assert not (source / "ran").exists()


@pytest.mark.parametrize(
    ("template", "detail"),
    [
        (None, "no template"),
        ("{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + TEMPLATE, "2 of 3 chats"),
    ],
)
def test_a_source_that_takes_fewer_chats(source, template, detail, exported):
    (source / "chat_template.jinja").unlink()
    edit_json(source / "tokenizer_config.json", chat_template=template)
    report = verify(exported(source, **F32))
    assert not mismatches(report)
    assert report.checks[1].detail.endswith(detail)


def test_a_template_in_chat_template_json_is_compared(source, exported):
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    out = exported(source, **F32)
    assert not mismatches(verify(out))
    edit_json(source / "chat_template.json", chat_template=f"Hello. {TEMPLATE}")
    assert list(mismatches(verify(out))) == ["chat prompt"]


def test_genais_gap_in_sentencepiece_is_reported_and_passes(tmp_path, exported):
    folder = make_checkpoint(tmp_path / "source", **LLAMA)
    pieces = ["<unk>", "</s>", "▁", *(f"<0x{i:02X}>" for i in range(256))]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(split=False), decoders.ByteFallback()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    report = verify(exported(folder, **F32))
    assert not mismatches(report)
    assert "NOT in og.Tokenizer" in report.checks[0].detail


# Planted faults are caught


def permute(tensors):
    name = "model.layers.1.self_attn.o_proj.weight"
    tensors[name] = tensors[name].roll(1, 1)


def swap_k_and_v(tensors):
    k, v = (f"model.layers.1.self_attn.{x}_proj.weight" for x in "kv")
    tensors[k], tensors[v] = tensors[v], tensors[k]


def swap_experts(tensors):
    a, b = (f"model.layers.1.mlp.experts.{i}.down_proj.weight" for i in (0, 1))
    tensors[a], tensors[b] = tensors[b], tensors[a]


def in_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


FAULTS = {
    "permuted tensor": lambda folder: edit_tensors(folder, permute),
    "swapped K and V": lambda folder: edit_tensors(folder, swap_k_and_v),
    "swapped experts": lambda folder: edit_tensors(folder, swap_experts),
    "wrong theta": in_config(**rope("default", rope_theta=20_000.0)),
    "window one too wide": in_config(sliding_window=8),
    "no window": in_config(sliding_window=None),
    "a window": in_config(model_type="mistral", sliding_window=256),
}
EVERY_MODELS = ["permuted tensor", "swapped K and V", "wrong theta"]
TINY_FAULTS = [
    *((name, fault) for name in ("llama-64", "qwen3-moe") for fault in EVERY_MODELS),
    ("qwen3-moe", "swapped experts"),
    ("mistral", "window one too wide"),
    ("mistral-page-window", "no window"),
]


def planted(checkpoint, fault, tmp_path, options):
    """The report on a package from a faulty copy of `checkpoint`."""
    FAULTS[fault](faulty := shutil.copytree(checkpoint, tmp_path / "faulty"))
    mobius.export(faulty, tmp_path / "out", **options)
    return verify(tmp_path / "out", str(checkpoint))


@pytest.mark.parametrize(("name", "fault"), TINY_FAULTS)
def test_the_loosest_bounds_catch(case, name, fault, tmp_path):
    assert mismatches(planted(case(name), fault, tmp_path, BF16)).keys() & LOGITS


def test_the_text_reaches_past_a_wide_window(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "source", "mistral", head_dim=16, sliding_window=700)
    assert "logits error" in mismatches(planted(checkpoint, "no window", tmp_path, F32))


def edit_model(package, **changes):
    config = json.loads((package / "genai_config.json").read_text())
    edit_json(package / "genai_config.json", model=config["model"] | changes)


def swap_two_tokens(package):
    model = json.loads((package / "tokenizer.json").read_text())["model"]
    model["vocab"]["7"], model["vocab"]["8"] = model["vocab"]["8"], model["vocab"]["7"]
    edit_json(package / "tokenizer.json", model=model)


@pytest.mark.parametrize(
    ("plant", "check", "detail"),
    [
        (lambda out: edit_model(out, eos_token_id=[EOS]), "EOS ids", "also stops at [256]"),
        (lambda out: edit_model(out, eos_token_id=[EOS, 256, 300]), "EOS ids", "does not stop at [300]"),
        (lambda out: (out / "chat_template.jinja").write_text(TEMPLATE + "<think>"), "chat prompt", "'<think>' in"),
        (swap_two_tokens, "tokenizer", "other ids"),
    ],
    ids=["dropped EOS id", "added EOS id", "changed template", "swapped tokens"],
)
def test_a_fault_beside_the_graph_fails_its_own_check(source, plant, check, detail, exported):
    edit_json(source / "generation_config.json", eos_token_id=[EOS, 256])
    plant(package := exported(source, **F32))
    found = mismatches(verify(package))
    assert list(found) == [check]
    assert detail in found[check].detail


def test_one_wrong_token_from_the_engine_is_caught(source, exported, monkeypatch):
    generate = Engine.generate

    def spoil(*arguments):
        replies = generate(*arguments)
        replies[0][13] ^= 1
        return replies

    monkeypatch.setattr(Engine, "generate", spoil)
    assert list(mismatches(verify(exported(source, **BF16)))) == ["generation"]


@pytest.mark.parametrize("has_experts", [False, True])
def test_a_few_rerouted_tokens_pass_only_with_experts_and_a_nan_never(has_experts):
    exact, noise = np.random.default_rng(0).normal(size=(2, 352, 64))
    bound = checks.bounds(checks.distance(exact + noise / 100, exact, has_experts), len(exact))

    def passes(logits):
        return all(x.passed for x in checks.logits_checks(checks.distance(logits, exact, has_experts), bound, 352))

    rerouted, broken = exact.copy(), exact.copy()
    rerouted[::40] += noise[::40]
    broken[100, 5] = np.nan
    assert (passes(exact), passes(rerouted), passes(broken)) == (True, has_experts, False)


# Quantization and adapters

ROUNDED = {
    "cpu-int4": F32 | {"quantize": "int4"},
    "cpu-int8": F32 | {"quantize": "int8"},
    "cpu-int4-f16-dynamic": {"ep": "cpu", "dtype": "f16", "quantize": "int4"},
    "cpu-cache-int8": F32 | {"kv_cache": "int8"},
    "cuda-int4-cache-fp8": BF16 | {"quantize": "int4", "kv_cache": "fp8"},
    "cuda-int8-f16": BF16 | {"quantize": "int8", "dtype": "f16"},
    "cuda-fp8": BF16 | {"quantize": "fp8"},
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, kind) for name in ("qwen2-64", "qwen3-moe") for kind in ROUNDED),
        *((name, "cpu-int4") for name in ("phi3-partial-rotary", "deepseek-v3-unnormalized", "minicpm3")),
    ],
)
def test_a_quantized_package_passes(case, name, kind, exported):
    report = verify(exported(case(name), **ROUNDED[kind]))
    assert not mismatches(report)
    assert any(check.name == "error beyond int4" for check in report.checks) == ("int4" in kind)


def test_a_narrow_cache_with_large_key_biases_passes(source, exported):
    """As in Qwen2. The bias also coarsens the channel that RoPE pairs with its own."""
    edit_tensors(source, lambda tensors: tensors["model.layers.0.self_attn.k_proj.bias"][31::64].fill_(200))
    assert not mismatches(verify(exported(source, **ROUNDED["cpu-cache-int8"])))


@pytest.mark.parametrize("fault", EVERY_MODELS)
@pytest.mark.parametrize(
    ("name", "kind"), [("llama-64", "cpu-int8"), ("llama-64", "cuda-fp8"), ("qwen3-moe", "cuda-int4-cache-fp8")]
)
def test_quantization_does_not_hide(case, name, kind, fault, tmp_path):
    assert mismatches(planted(case(name), fault, tmp_path, ROUNDED[kind])).keys() & {*LOGITS, "error beyond int4"}


@pytest.mark.parametrize(
    ("name", "scheme", "options"),
    [
        ("qwen2-64", "gptq", F32),
        ("qwen3-moe", "awq", F32),
        ("deepseek-v3", "fp8-block", BF16),
        ("qwen3-16", "ct-w4a16", F32 | {"quantize": "none"}),
    ],
)
def test_a_prequantized_source(case, name, scheme, options, exported, tmp_path):
    packed, plain = prequantize(case(name, on_grid=True), tmp_path, scheme)
    package = exported(packed, **options)
    own, independent = verify(package), verify(package, str(plain))
    assert (own.passed, own.unchecked, independent.passed, independent.unchecked) == (True, ("unpacking",), True, ())
    assert [x.value for x in own.checks[3:]] == pytest.approx([x.value for x in independent.checks[3:]], rel=0.01)


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter(case, exported, tmp_path):
    adapter = make_adapter(case("qwen2-64"), tmp_path / "adapter", **VOCABULARY["head"])
    code, stdout, _ = run(package := exported(case("qwen2-64"), adapter=adapter, **ROUNDED["cpu-int4"]))
    assert code == 0
    assert "allow for its int4 weights.\nNot checked: mobius's own merging" in stdout

    moved = adapter.rename(tmp_path / "moved")
    code, _, stderr = run(package)
    assert (code, "Say where it is now with --adapter" in stderr) == (2, True)
    assert run(package, "--adapter", moved)[0] == 0
    edit_json(moved / "adapter_config.json", lora_alpha=6)
    assert run(package, "--adapter", moved)[0] == 1


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_on_a_prequantized_source(case, exported, tmp_path):
    packed, plain = prequantize(case("qwen2-64"), tmp_path, "awq")
    package = exported(packed, adapter=make_adapter(plain, tmp_path / "adapter"), **F32)
    assert verify(package).unchecked == ("unpacking", "merging")
    assert not mismatches(verify(package, str(plain)))


# A real model


def test_smollm2_passes(smollm2, exported):
    assert not mismatches(verify(exported(smollm2, **BF16)))


def test_smollm2_with_a_window_that_hides_a_few_tokens_fails(smollm2, tmp_path):
    assert mismatches(planted(smollm2, "a window", tmp_path, BF16)).keys() >= LOGITS


def test_smollm2_in_int4_with_a_wrong_theta_fails(smollm2, tmp_path):
    """Its error is hardly more than int4's own."""
    assert list(mismatches(planted(smollm2, "wrong theta", tmp_path, ROUNDED["cpu-int4"]))) == ["error beyond int4"]


# The command


def test_the_table_the_json_and_the_exit_code(case, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "has_gpu", lambda: False)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    package = exported(case("llama-16"), **BF16)
    code, stdout, _ = run(package)
    assert (code, stdout.count("  ok  ")) == (0, 7)
    assert "the CUDA kernels were not checked" in stdout

    code, stdout, _ = run(package, "--model", case("qwen3-16"), "--json")
    report = json.loads(stdout)
    assert (code, report["passed"], report["ran_on"], report["dtype"]) == (1, False, "lowered", "bf16")
    assert all(x["value"] > x["bound"] for x in report["checks"] if x["name"] in LOGITS)
    assert not list(tmp_path.glob("*/mobius-verify-*"))


def truncate(path):
    path.write_bytes(path.read_bytes()[:4000])


@pytest.mark.parametrize(
    ("damage", "options", "code", "message"),
    [
        (lambda out, _: (out / "mobius.json").unlink(), F32, 2, "has no mobius.json"),
        (lambda out, _: (out / "model.onnx.data").unlink(), F32, 2, "lacks model.onnx.data"),
        (lambda out, _: edit_json(out / "mobius.json", options={}), F32, 1, "is damaged"),
        (lambda out, _: truncate(out / "model.onnx.data"), F32, 1, "could not"),
        (lambda out, _: truncate(out / "model.onnx"), BF16, 1, "could not"),
        (lambda _, source: shutil.rmtree(source), F32, 2, "is gone.\n  Fix: Say where it is now with --model"),
        (lambda _, source: (source / "model.safetensors").rename(source / "pytorch_model.bin"), F32, 2, "pickled"),
        (lambda _, source: edit_json(source / "config.json", vocab_size=400), F32, 1, "320 logits"),
        (lambda _, source: edit_json(source / "config.json", model_type="gpt2"), F32, 2, "not a checkpoint that"),
        (lambda _, source: edit_json(source / "config.json", intermediate_size=64), F32, 2, "fill at random"),
        (lambda _, source: edit_tensors(source, lambda x: x.pop("model.norm.weight")), F32, 2, "fill at random"),
    ],
)
def test_what_cannot_be_verified_is_explained(source, damage, options, code, message, exported):
    damage(package := exported(source, **options), source)
    found, stdout, stderr = run(package)
    assert (found, stdout) == (code, "")
    assert message in stderr


def test_a_full_disk_is_refused_and_left_clean(source, exported, tmp_path, monkeypatch):
    package, usage = exported(source, **BF16), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(session, "has_gpu", lambda: False)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(Refused, match="TMPDIR"):
        verify(package)
    assert not list(tmp_path.glob("*/mobius-verify-*"))


def test_a_model_that_overflows_f16_never_passes(source, exported, monkeypatch):
    """The lowered graph computes in f32, so only the reference shows the overflow that a GPU would meet."""
    monkeypatch.setattr(session, "has_gpu", lambda: False)
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(torch.tensor(1e5)))
    with pytest.raises(MobiusError, match="--dtype bf16"):
        verify(exported(source, **KINDS["cuda-paged-f16"]))


def test_one_copy_of_the_weights_is_loaded_at_a_time(source, exported, monkeypatch):
    loaded, alive = [], []

    def watch(owner, name):
        load = getattr(owner, name)

        def watched(self, *arguments):
            alive.append(sum(earlier() is not None for earlier in loaded))
            model = load(self, *arguments)
            loaded.append(weakref.ref(self if model is None else model))
            return model

        monkeypatch.setattr(owner, name, watched)

    for owner, name in ((Engine, "__init__"), (session.Session, "__init__"), (Reference, "_load")):
        watch(owner, name)
    verify(exported(source, **BF16))
    assert alive == [0, 0, 0, 0]


def test_without_torch_it_names_the_extra(source, exported):
    script = "import sys; sys.modules['torch'] = None; from mobius.exporter.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "verify", exported(source, **F32)], capture_output=True)
    assert result.returncode == 1
    assert b'needs torch.\n  Fix: Run pip install ".[verify]"' in result.stderr


def test_a_source_in_which_transformers_finds_no_vocabulary_is_refused(source, exported):
    package = exported(source, **F32)
    (source / "tokenizer.json").unlink()
    edit_json(source / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    with pytest.raises(Refused, match="finds no vocabulary"):
        verify(package)


# On a GPU


def passes_on_the_gpu(package):
    report = verify(package)
    print({check.name: f"{check.value:.3g} / {check.bound:.3g}" for check in report.checks if check.value is not None})
    assert report.ran_on == "cuda"
    assert not mismatches(report)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", CUDA_KINDS)
@pytest.mark.parametrize("name", CASES)
def test_cuda_every_family_passes(case, name, kind, exported):
    passes_on_the_gpu(exported(case(name), **KINDS[kind]))


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{"block_size": 16}, {"block_size": 512}, {"context_length": 40}], ids=str)
def test_cuda_other_pools_pass(case, options, exported):
    passes_on_the_gpu(exported(case("qwen3-64"), **BF16, **options))


@pytest.mark.cuda
def test_cuda_a_layer_of_two_attention_nodes_passes(case, exported):
    passes_on_the_gpu(exported(case("mistral-page-window"), **BF16, block_size=32))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", CUDA_KINDS)
def test_cuda_smollm2_passes(smollm2, kind, exported):
    passes_on_the_gpu(exported(smollm2, **KINDS[kind]))


@pytest.mark.cuda
@pytest.mark.parametrize("fault", [*EVERY_MODELS, "a window"])
def test_cuda_smollm2_faults_are_caught(smollm2, fault, tmp_path):
    report = planted(smollm2, fault, tmp_path, BF16)
    assert report.ran_on == "cuda"
    assert mismatches(report).keys() & LOGITS


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [kind for kind in ROUNDED if kind.startswith("cuda")])
@pytest.mark.parametrize("name", ["qwen2-64", "qwen3-moe", "smollm2"])
def test_cuda_a_quantized_package_passes(case, smollm2, name, kind, exported):
    passes_on_the_gpu(exported(smollm2 if name == "smollm2" else case(name), **ROUNDED[kind]))
