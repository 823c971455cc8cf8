"""What is particular to the hybrid Qwens: recurrent state in the Engine, and the multi-token prediction head."""

import json
import shutil

import numpy as np
import pytest
import torch
from checkpoints import CASES, edit_json, edit_tensors, make_checkpoint
from folders import SINGLE, contents, refusal
from random_models import GEOMETRIES, PredictionHead, hollow_checkpoint
from safetensors.torch import load_file
from traces import SEQUENCES, load_reference, regrets

import mobius
from mobius.exporter import genai_config
from mobius.exporter.runtime import pool
from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.runtime.generators import open_engine
from mobius.exporter.runtime.lowering import lower_package
from mobius.exporter.runtime.session import Session, shuffled_pages

CASE = "qwen3.5-mtp"
PAGED = {"features": "paged-attention"}
POOL = {"engine": {"dynamic_batching": {"num_blocks": 32}}}
TARGETS = pytest.mark.parametrize(
    ("ep", "dtype"), [("cpu", "f32"), *(pytest.param("cuda", x, marks=pytest.mark.cuda) for x in ("f16", "bf16"))]
)


def check_greedy(checkpoint, dtype, prompt, reply):
    """Exact in f32. Otherwise a token may miss the best logit by as much as transformers' own logits move."""
    model, noise = load_reference(checkpoint), 1e-4
    if dtype != "f32":
        with torch.no_grad():
            exact, rounded = (x(torch.tensor([prompt])).logits for x in (model, load_reference(checkpoint, dtype)))
        noise = (exact - rounded).abs().max()
    found = regrets(model, prompt, reply)
    assert len(reply) >= 8
    assert found.max() <= noise
    assert (found == 0).float().mean() >= 0.75


@TARGETS
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_a_split_prefill_and_a_prefix_hit(case, name, ep, dtype, out):
    mobius.export(case(name), out, ep=ep, dtype=dtype, **PAGED)
    engine, shared = Engine(out, POOL), torch.cat([SEQUENCES[0], SEQUENCES[2]])[:530].tolist()
    for ending, hits in ((SEQUENCES[1][:9], 0), (SEQUENCES[1][20:33], 512)):
        prompt = shared + ending.tolist()
        engine.submit(prompt, Sampling(12, 12))
        steps = []
        while engine.busy:
            steps.append(engine.step())
        assert (steps[0] == []) == (not hits)  # the whole prompt takes more than one step
        assert steps[-1][-1].cached_prompt_tokens == hits
        check_greedy(case(name), dtype, prompt, [event.token for events in steps for event in events])


@pytest.mark.parametrize("blocks", [37, 38, None])
def test_the_longest_prompt_can_come_again(case, out, blocks):
    """With a prefix hit, the Engine wants room for the prompt twice. On CPU there is that much for a whole context."""
    mobius.export(case("qwen3.5"), out, ep="cpu", block_size=16, max_batch_size=1, **PAGED)
    engine, _ = pool.load(out, True, blocks and {"engine": {"dynamic_batching": {"num_blocks": blocks}}})
    assert engine.max_length == (blocks // 2 * 16 if blocks else 1024)
    for _ in range(2):
        engine.submit([5] * (engine.max_length - 1), Sampling(1))
        *_, last = engine.run()
    assert last.cached_prompt_tokens >= 256


@torch.no_grad()
def head_logits(checkpoint, dtype, tokens, hidden):
    """The head as Qwen describes it, in transformers' own layer."""
    model = load_reference(checkpoint, dtype)
    head = PredictionHead(model.model).to(model.dtype)
    head.load_state_dict({k[4:]: x for k, x in load_file(checkpoint / SINGLE).items() if k.startswith("mtp.")})
    x = [head.pre_fc_norm_embedding(model.model.embed_tokens(tokens)), head.pre_fc_norm_hidden(hidden.to(model.dtype))]
    x = head.fc(torch.cat(x, -1))[None]
    rotary, positions = model.model.rotary_emb, torch.arange(len(tokens))[None]
    x = head.layers[0](x, rotary(x, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions))
    return model.lm_head(head.norm(x))[0].float()


@TARGETS
@pytest.mark.parametrize("name", ["qwen3.5-mtp", "qwen3-next"])
def test_the_heads_logits(case, name, ep, dtype, out):
    mobius.export(case(name), out, ep=ep, dtype=dtype, **PAGED)
    with torch.no_grad():
        hidden = load_reference(case(name)).model(SEQUENCES[0][None, :-1]).last_hidden_state[0]
    tokens, session = SEQUENCES[0][1:], Session(out, threads=1, graph="mtp.onnx")
    session.allocate(shuffled_pages([len(tokens)], session.block_size))
    steps = [slice(0, 250), *(slice(i, i + 1) for i in range(250, len(tokens)))]
    found = np.concatenate([session.step({0: tokens[at].tolist()}, hidden[at].numpy())[0] for at in steps])
    exact = head_logits(case(name), "f32", tokens, hidden)

    def error(logits):
        """Of each token, of which a rounding may send a few to another expert."""
        return ((logits - exact).norm(dim=1) / exact.norm(dim=1)).quantile(1 if dtype == "f32" else 0.75)

    bound = 2e-5 if dtype == "f32" else 1.25 * error(head_logits(case(name), dtype, tokens, hidden))
    assert error(torch.from_numpy(found)) <= bound


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    """A model whose next token depends mostly on its last one, and a head that has learnt just that."""
    folder = make_checkpoint(tmp_path_factory.mktemp("predictable"), **CASES[CASE] | {"tie_word_embeddings": False})

    def teach(tensors):
        for name, x in tensors.items():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                x *= 0.02
        tensors["mtp.fc.weight"] = torch.eye(128, 256).bfloat16()
        tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
        tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"].clone()

    edit_tensors(folder, teach)
    return folder


def check_drafting(package, checkpoint, dtype, exact=True):
    engine, prompts = Engine(package, POOL), [SEQUENCES[0][:240].tolist(), SEQUENCES[1].tolist()]
    replies = engine.generate(prompts, Sampling(40))
    stats = engine.speculative_stats()
    assert 10 < stats["draft_tokens_accepted"] < stats["draft_tokens_proposed"]
    for prompt, reply in zip(prompts, replies, strict=True):
        if exact:
            check_greedy(checkpoint, dtype, prompt, reply)
        assert regrets(load_reference(checkpoint), prompt, reply).median() == 0


@TARGETS
def test_stock_genai_drafts_with_the_head(predictable, ep, dtype, out):
    mobius.export(predictable, out, ep=ep, dtype=dtype, **PAGED)
    check_drafting(out, predictable, dtype)


@TARGETS
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"kv_cache": "int8"}], ids=str)
def test_a_quantized_package_drafts_too(predictable, options, ep, dtype, out):
    mobius.export(predictable, out, ep=ep, dtype=dtype, **PAGED, **options)
    check_drafting(out, predictable, dtype, exact=False)


def test_a_cuda_package_drafts_when_lowered(predictable, out, tmp_path):
    mobius.export(predictable, out, **PAGED)
    (tmp_path / "lowered").mkdir()
    lower_package(out, tmp_path / "lowered")
    check_drafting(tmp_path / "lowered", predictable, "bf16")


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_the_heads_pools_leave_room_for_a_whole_context(model, out, kv_cache, monkeypatch):
    monkeypatch.setattr(genai_config, "CPU_POOL_BYTES", 0)
    mobius.export(model, out, ep="cpu", yarn=8, kv_cache=kv_cache, **PAGED)
    assert Engine(out).max_length == pool.load(out, False)[0].max_length == 8 * 1024


@pytest.mark.parametrize(("name", "batch"), [("qwen3.5-0.8b", 16), ("qwen3.5-27b", 8)])
def test_the_default_batch_leaves_room_for_the_states(name, batch, tmp_path, out):
    source = hollow_checkpoint(tmp_path / "in", GEOMETRIES[name])
    assert f" for {batch} requests" in str(mobius.export(source, out, dry_run=True, **PAGED).notes)
    assert " for 48 requests" in str(mobius.export(source, out, dry_run=True, max_batch_size=48, **PAGED).notes)
    assert "--gpu-memory cannot" in refusal(source, out, gpu_memory="80GB", **PAGED)


def test_the_head_drafts_up_to_the_end_of_the_context(predictable, out):
    """The RoPE tables have no row past it, and on CUDA nothing would say so."""
    mobius.export(predictable, out, ep="cpu", context_length=40, **PAGED)
    for engine in (Engine(out), pool.load(out, True)[0]):
        prompts = [SEQUENCES[0][:length].tolist() for length in range(30, 40)]
        lengths = [len(x + y) for x, y in zip(prompts, engine.generate(prompts, Sampling(20)), strict=True)]
        assert max(lengths) == np.median(lengths) == 40  # a reply may also end by itself
        assert engine.speculative_stats()["draft_tokens_accepted"]


def test_the_head_stores_no_second_embedding(tmp_path, out):
    source = make_checkpoint(tmp_path / "in", **CASES[CASE] | {"tie_word_embeddings": False, "vocab_size": 16384})
    summary = mobius.export(source, out, **PAGED)
    assert set(contents(out)) == set(summary.files)
    assert (out / "mtp.onnx.data").stat().st_size < 16384 * 128 * 2
    model, data = json.loads((out / "genai_config.json").read_text())["model"], (out / "model.onnx.data").read_bytes()
    assert model["decoder"]["shared_initializers"] == (shared := model["mtp"]["shared_initializers"])
    assert [x["name"] for x in shared] == ["embed_tokens.weight", "lm_head.weight"]
    head = load_file(source / SINGLE)["lm_head.weight"].T.contiguous().view(torch.uint8).numpy().tobytes()
    assert data[int(shared[1]["offset"]) :][: int(shared[1]["length"])] == head


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        (PAGED | {"mtp": False}, None),
        ({}, None),
        (PAGED, "mtp.layers.1.norm.weight"),
        (PAGED, "mtp.embed_tokens.weight"),
    ],
    ids=["no-mtp", "dynamic", "two layers", "its own embedding"],
)
def test_what_is_left_out_is_said(model, out, options, extra):
    edit_tensors(model, lambda tensors: extra and tensors.update({extra: torch.ones(4)}))
    summary = mobius.export(model, out, ep="cpu", **options)
    assert "vision tower is left out" in summary.notes[0]
    assert "prediction layers are left out" in summary.notes[1]
    assert not any("mtp" in name for name in contents(out))


def test_a_damaged_head_is_refused_with_the_way_round(model, out):
    edit_tensors(model, lambda tensors: tensors.pop("mtp.norm.weight"))
    text = refusal(model, out, **PAGED)
    assert "mtp.norm.weight is missing" in text
    assert "--no-mtp" in text
    mobius.export(model, out, mtp=False, **PAGED)


def test_the_dynamic_graph_takes_a_seed_and_outlives_a_grammar_with_no_way_out(case, out):
    mobius.export(case("qwen3.5"), out, ep="cpu")
    engine = open_engine(out)
    one, again, other = (engine.generate([[5, 6]], Sampling(12, 12, temperature=1, seed=x)) for x in (1, 1, 2))
    assert one == again != other
    endless = json.dumps({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})
    assert len(engine.generate([[5, 6]], Sampling(400, json_schema=endless))[0]) <= 400
    assert engine.generate([[5, 6]], Sampling(12, 12, temperature=1, seed=1)) == one
    assert "cannot load recurrent" in refusal(case("qwen3.5"), out, ep="cpu", runtime="onnx-genai")


def test_other_families_have_no_place_for_a_head_or_a_tower(case, tmp_path, out):
    source = shutil.copytree(case("qwen3-64"), tmp_path / "in")
    edit_tensors(source, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(4), "visual.x": torch.ones(4)}))
    assert refusal(source, out, **PAGED).count("has no place") == 2


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"layer_types": ["linear_attention"] * 3},
        {"layer_types": ["linear_attention", "full_attention", "sliding_attention"]},
        {"linear_num_value_heads": 3},
        {"linear_conv_kernel_dim": 1},
        {"hidden_size": None},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_right_is_refused_by_its_key(model, out, change):
    edit_json(
        model / "config.json", text_config=json.loads((model / "config.json").read_text())["text_config"] | change
    )
    assert next(iter(change)) in refusal(model, out)
