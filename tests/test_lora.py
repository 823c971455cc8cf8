"""--adapter, against peft's own unmerged model."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import peft
import pytest
import torch
from checkpoints import edit_json, edit_tensors
from mock_hub import NAME, Hub
from random_models import save_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import mobius
from mobius.exporter.checkpoint import Checkpoint
from mobius.exporter.lora import TENSORS, Adapter
from mobius.exporter.runtime.session import Session, shuffled_pages
from mobius.exporter.runtime.text import Text
from mobius.exporter.runtime.verify import verify
from mobius.exporter.source import Source
from mobius.exporter.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CPU = {"features": ["paged-attention"], "ep": "cpu"}
TOKENS = list(range(3, 300, 7))
TIED, UNTIED = "qwen2-64", "qwen3-16"
UP = "base_model.model.model.layers.1.mlp.up_proj"


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")


def make_adapter(source, folder, save_embedding_layers="auto", **settings):
    """Noise stands in for training. It also reaches the base's embedding, as the rows of new tokens do."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "up_proj"], **settings}
    model = peft.get_peft_model(load(source), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad or ("embed_tokens" in name and "original" not in name):
                weight.add_(torch.randn_like(weight) * 0.05)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def edit_adapter(folder, change):
    change(tensors := {name: tensor.clone() for name, tensor in load_file(folder / TENSORS).items()})
    (folder / TENSORS).unlink()
    save_file(tensors, folder / TENSORS)


@torch.no_grad()
def check(source, adapter, out):
    session = Session(mobius.export(source, out, adapter=adapter, **CPU) and out)
    session.allocate(shuffled_pages([len(TOKENS)], session.block_size))
    found, model = torch.tensor(session.step({0: TOKENS})[0]), load(source)
    before = model(torch.tensor([TOKENS])).logits[0]
    expected = peft.PeftModel.from_pretrained(model, adapter).eval()(torch.tensor([TOKENS])).logits[0]
    assert (found - expected).norm() < 2e-5 * expected.norm() < 1e-3 * (before - expected).norm()


def test_an_adapter_trained_with_the_vision_tower(case, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "AutoModelForCausalLM", AutoModelForImageTextToText)
    settings = {"target_modules": "all-linear", "alpha_pattern": {r"^model\.language_model\.layers\.0.*": 40}}
    adapter = make_adapter(case("qwen3.5-mtp"), tmp_path / "adapter", **settings)
    assert any(".visual." in name for name in load_file(adapter / TENSORS))
    check(case("qwen3.5-mtp"), adapter, tmp_path / "out")


@pytest.fixture(scope="module")
def plain(case, tmp_path_factory):
    return make_adapter(case(TIED), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


PATTERNS = {
    "rank_pattern": {"layers.1.mlp.up_proj": 2, "up_proj": 6, "proj": 3, r"^model\.layers\.0\..*q_proj": 5},
    "alpha_pattern": {"^q_proj": 99, "[01].self_attn.q_proj": 3.5, "layers.0": 77},
}
VOCABULARY = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both": {"target_modules": ["embed_tokens", "lm_head"], "save_embedding_layers": False},
    "kept tied": {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    "copied embedding": {"modules_to_save": ["embed_tokens"]},
    "copied head": {"modules_to_save": ["lm_head"]},
    "copies kept tied": {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    "saved": {"save_embedding_layers": True},
    "saved and copied": {"modules_to_save": ["embed_tokens"], "save_embedding_layers": True},
    "saved and both copied": {"modules_to_save": ["embed_tokens", "lm_head"], "save_embedding_layers": True},
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (UNTIED, {"target_modules": "all-linear", "lora_dropout": 0.5}),
        (UNTIED, {"target_modules": r".*\.[ko]_proj", "exclude_modules": ["0.self_attn.k_proj"]}),
        (TIED, PATTERNS),
        (TIED, {**PATTERNS, "use_rslora": True, "init_lora_weights": "gaussian"}),
        (TIED, {"layers_to_transform": 0, "init_lora_weights": "orthogonal"}),
        (TIED, {"modules_to_save": ["norm", "down_proj"], "bias": "lora_only"}),
        ("llama-biases", {"bias": "all"}),
        ("phi3-partial-rotary", {"target_modules": "all-linear"}),
        ("minicpm3", {"target_modules": "all-linear"}),
        ("qwen3.5", {"target_modules": "all-linear"}),
        ("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]}),
        ("deepseek-v3", {"target_modules": ["kv_b_proj", "q_a_proj", "o_proj"]}),
        *((TIED, settings) for settings in VOCABULARY.values()),
        *((UNTIED, VOCABULARY[kind]) for kind in ("embedding", "both", "copied head", "saved")),
    ],
    ids=str,
)
def test_the_package_matches_peft(case, name, settings, tmp_path):
    check(case(name), make_adapter(case(name), tmp_path / "adapter", **settings), tmp_path / "out")


@pytest.mark.parametrize("shift", [0, 1], ids=["equal", "different"])
def test_a_tied_model_that_stores_its_head_too(case, shift, tmp_path):
    source = shutil.copytree(case(TIED), tmp_path / "source")
    edit_tensors(source, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"].roll(shift, 0)}))
    check(source, make_adapter(source, tmp_path / "adapter", **VOCABULARY["embedding"]), tmp_path / "out")


@pytest.mark.parametrize(("kind", "copies"), [("kept tied", 1), ("copies kept tied", 1), ("head", 2)])
def test_what_stays_tied_is_stored_once(case, kind, copies, tmp_path):
    adapter = make_adapter(case(TIED), tmp_path / "adapter", **VOCABULARY[kind])
    sizes = []
    for options in ({}, {"adapter": adapter}):
        mobius.export(case(TIED), tmp_path / "out", **CPU, **options)
        sizes.append((tmp_path / "out/model.onnx.data").stat().st_size)
    assert round((sizes[1] - sizes[0]) / (320 * 128 * 4)) == copies - 1


def merged(source, adapter, tied=True):
    return Weights(Checkpoint(Source.locate(source)), None, Adapter(Source.locate(adapter)), tied).open()


def test_an_adapter_does_not_hide_a_missing_head(case, tmp_path):
    ledger = merged(case(TIED), make_adapter(case(TIED), tmp_path, **VOCABULARY["embedding"]), False)
    ledger.take("lm_head.weight", (320, 128))
    with pytest.raises(mobius.Refused, match=r"lm_head\.weight is missing"):
        ledger.close([".*"])


def test_the_merge_comes_before_quantization(case, plain, tmp_path):
    """Both orders would give like logits, but only this one gives the bytes of a checkpoint merged beforehand."""
    source, ledger = shutil.copytree(case(TIED), tmp_path / "source"), merged(case(TIED), plain)

    def merge(tensors):
        for name, tensor in tensors.items():
            values = np.concatenate(list(ledger.take(name.removeprefix("model."), tuple(tensor.shape)).strips()))
            tensors[name] = torch.tensor(values.astype(np.float32)).view(tensor.shape)

    edit_tensors(source, merge)
    mobius.export(source, tmp_path / "a", quantize="int4")
    mobius.export(case(TIED), tmp_path / "b", quantize="int4", adapter=plain)
    assert (tmp_path / "a/model.onnx.data").read_bytes() == (tmp_path / "b/model.onnx.data").read_bytes()


def test_a_tile_has_the_same_bits_however_it_is_cut_and_takes_little_memory(tmp_path):
    size, rank = 2048, 64
    save_file({"model.layers.1.mlp.up_proj.weight": torch.zeros(size, size)}, tmp_path / "model.safetensors")
    (adapter := tmp_path / "adapter").mkdir()
    peft.LoraConfig(r=rank, target_modules=["up_proj"]).save_pretrained(adapter)
    factors = {f"{UP}.lora_A.weight": torch.randn(rank, size), f"{UP}.lora_B.weight": torch.randn(size, rank)}
    save_file(factors, adapter / TENSORS)
    weight = merged(tmp_path, adapter).take("layers.1.mlp.up_proj.weight", (size, size))
    whole = weight.read(slice(0, size), slice(0, size))
    tracemalloc.start()
    for tile in ((slice(5, 6), slice(0, size)), (slice(100, 131), slice(3, 900))):
        assert np.array_equal(weight.read(*tile), whole[tile])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 3


def setting(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def tensors(change):
    return lambda folder: edit_adapter(folder, change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: peft.IA3Config().save_pretrained(folder), "IA3"),
        (lambda folder: peft.PromptTuningConfig(task_type="CAUSAL_LM").save_pretrained(folder), "PROMPT_TUNING"),
        (setting(use_dora=True), "use_dora"),
        (setting(lora_bias=True), "lora_bias"),
        (setting(layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
        (setting(target_parameters=["mlp.experts.down_proj"]), "target_parameters"),
        (setting(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (setting(trainable_token_indices=[0]), "trainable_token_indices"),
        (setting(a_future_variant=True), "a_future_variant"),
        *((setting(init_lora_weights=x), x) for x in ("pissa_niter_4", "olora", "loftq", "corda")),
        (setting(r=8), r"shape \[4, 128\], where \[8, 128\]"),
        *((setting(**x), "impossible") for x in ({"r": 0}, {"lora_alpha": "8"}, {"rank_pattern": {"(": 1}})),
        (setting(target_modules=["q_proj"]), "up_proj.lora_A.weight matches nothing"),
        (setting(layers_to_transform=[0]), "layers.1.*matches nothing"),
        (tensors(lambda x: x.update({"base_model.model.score.weight": torch.ones(2)})), "score.weight matches nothing"),
        (tensors(lambda x: x.update({"base_model.model.lm_head.weight": torch.ones(321, 128)})), "resized"),
        (tensors(lambda x: x.pop(f"{UP}.lora_B.weight")), "lora_B.weight is missing"),
        (tensors(lambda x: x.update({name: tensor.char() for name, tensor in x.items()})), "stored as I8"),
        (tensors(dict.clear), "holds no tensors"),
        (lambda folder: (folder / TENSORS).rename(folder / "adapter_model.bin"), "a pickle"),
        (lambda folder: (folder / TENSORS).write_bytes((folder / TENSORS).read_bytes()[:-9]), "truncated"),
        (lambda folder: (folder / TENSORS).unlink(), f"has no {TENSORS}"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "has no adapter_config.json"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(case, adapter, damage, message, tmp_path):
    damage(adapter)
    with pytest.raises(mobius.Refused, match=message):
        mobius.export(case(TIED), tmp_path / "out", adapter=adapter, dry_run=True)


def test_another_models_adapter_is_refused(case, plain, tmp_path):
    with pytest.raises(mobius.Refused, match="the model that the adapter was trained on"):
        mobius.export(case(UNTIED), tmp_path / "out", adapter=plain)
    assert not (tmp_path / "out").exists()


def test_a_nan_in_the_adapter_fails_the_export(case, adapter, tmp_path):
    edit_adapter(adapter, lambda x: x[f"{UP}.lora_A.weight"][1, 2].fill_(float("nan")))
    with pytest.raises(mobius.MobiusError, match=r"up_proj\.weight with the adapter holds NaN"):
        mobius.export(case(TIED), tmp_path / "out", adapter=adapter)


def test_the_command_takes_a_hub_id_and_needs_neither_peft_nor_torch(case, plain, tmp_path):
    (hub := Hub()).publish(plain)
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": ""}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    script = "import sys; sys.modules.update(torch=None, peft=None); from mobius.exporter.cli import main; main()"
    arguments = ["export", case(TIED), tmp_path / "a", "--adapter", NAME]
    subprocess.run([sys.executable, "-c", script, *arguments], env=os.environ | env, check=True)
    hub.stop()
    mobius.export(case(TIED), tmp_path / "b", adapter=plain)
    assert (tmp_path / "a/model.onnx.data").read_bytes() == (tmp_path / "b/model.onnx.data").read_bytes()
    assert json.loads((tmp_path / "a/mobius.json").read_text())["adapter"]["model"] == NAME


def test_a_tokenizer_saved_with_the_adapter_is_the_one_exported(case, adapter, tmp_path):
    (adapter / "chat_template.jinja").touch()
    with pytest.raises(mobius.Refused, match="not the tokenizer"):
        mobius.export(case(TIED), tmp_path / "out", adapter=adapter, **CPU)
    save_tokenizer(adapter)
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    mobius.export(case(TIED), tmp_path / "out", adapter=adapter, **CPU)
    assert Text(tmp_path / "out").render_chat([{"role": "user", "content": "Hi"}]) == "Q: Hi A:"
    assert verify(tmp_path / "out").passed


def test_an_empty_name_is_not_taken_for_no_adapter(case, tmp_path):
    with pytest.raises(mobius.MobiusError, match="There is no folder"):
        mobius.export(case(TIED), tmp_path, adapter="")
