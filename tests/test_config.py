"""config.json: its spellings, its defaults and its RoPE, against what transformers makes of the same file."""

import json
import shutil

import numpy as np
import pytest
import torch
from checkpoints import BASE, CASES, edit_json, longrope, rope, yarn
from folders import contents
from hypothesis import given, settings
from hypothesis import strategies as st
from traces import errors, graph_trace, load_reference, reference_trace
from transformers import AutoConfig, AutoModelForCausalLM

import mobius
from mobius.components.mla import LatentAttention
from mobius.components.moe import Experts
from mobius.components.recurrent import GatedDelta
from mobius.exporter.options import Options
from mobius.exporter.preflight import preflight

PAGED = ("paged-attention",)


def parse(values, **options):
    return preflight(values, Options(features=PAGED, **options), [])


def refusal(values, **options):
    with pytest.raises(mobius.Refused) as caught:
        parse(values, **options)
    return str(caught.value)


def tiny(name, **changes):
    return {**BASE, **CASES[name], **changes}


def check_against_transformers(values, **options):
    """Compares with the modules that transformers builds, not only with its config."""
    ours, config = parse(values, **options), AutoConfig.for_model(**json.loads(json.dumps(values)))
    config = config.get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).model
    assert (ours.vocabulary, ours.norm.size) == model.embed_tokens.weight.shape
    assert ours.tied == config.tie_word_embeddings
    if config.model_type != "minicpm3":  # which folds its depth scale into the epsilon
        assert ours.norm.eps == (model.norm.eps if ours.norm.centred else model.norm.variance_epsilon)
    for layer, theirs in zip(ours.layers, model.layers, strict=True):
        spec, attention = layer.attention, getattr(theirs, "self_attn", None)
        if isinstance(spec, GatedDelta):
            linear = theirs.linear_attn
            assert (spec.channels, 1, spec.kernel) == linear.conv1d.weight.shape
            assert (spec.key_heads, spec.key_size) == (linear.num_k_heads, linear.head_k_dim)
            assert (spec.value_heads, spec.value_size) == (linear.num_v_heads, linear.head_v_dim)
        elif isinstance(spec, LatentAttention):
            assert (spec.count * (spec.plain + spec.value), spec.rank) == attention.kv_b_proj.weight.shape
            assert (spec.query_rank, spec.rotary) == (attention.q_lora_rank, attention.qk_rope_head_dim)
            assert spec.scale == pytest.approx(attention.scaling)
        else:
            assert (spec.heads.size, spec.heads.query) == (attention.head_dim, config.num_attention_heads)
            assert spec.heads.key_value == config.num_key_value_heads
            assert spec.qkv_bias == (attention.q_proj.bias is not None)
            assert spec.output_bias == (attention.o_proj.bias is not None)
            assert bool(spec.heads.qk_norm) == hasattr(attention, "q_norm")
            window = config.sliding_window if config.model_type == "mistral" else None
            assert spec.heads.window == getattr(attention, "sliding_window", window)
        if isinstance(layer.mlp, Experts):
            router = layer.mlp.router
            assert (router.experts, layer.mlp.hidden, layer.mlp.inner) == theirs.mlp.experts.down_proj.shape
            assert router.chosen == config.num_experts_per_tok
            assert router.normalize == bool(getattr(config, "norm_topk_prob", True))
            assert layer.mlp.scale == getattr(config, "routed_scaling_factor", 1)
        else:
            assert (layer.mlp.hidden, layer.mlp.inner) == theirs.mlp.down_proj.weight.shape
    rotary, table = type(model.rotary_emb)(config), ours.positions
    np.testing.assert_allclose(table.rope.frequencies(table.default_length), rotary.inv_freq, rtol=1e-6)
    assert table.rope.magnitude == pytest.approx(rotary.attention_scaling)
    return ours


REFUSED = {
    "hunyuan-7b-instruct-gptq-int4": "hunyuan_v1_dense",
    "qwen2.5-7b-instruct-1m": "dual-chunk",
    "qwen2.5-vl-7b-instruct": "vision model",
}


def test_every_published_config_agrees_or_is_refused(shared):
    paths = sorted((shared / "configs").glob("*.json"))
    assert len(paths) > 30
    for path in paths:
        values = json.loads(path.read_text())
        if path.stem in REFUSED:
            assert REFUSED[path.stem] in refusal(values), path.stem
            continue
        length = check_against_transformers(values).positions.default_length
        assert length == (
            131072 if "yarn" in path.stem else values.get("text_config", values)["max_position_embeddings"]
        ), path.stem


def test_published_configs_that_need_an_option(shared):
    values = json.loads((shared / "configs/qwen2.5-7b-instruct-1m.json").read_text())
    assert "--context-length 262144" in refusal(values)
    assert "dual-chunk" in refusal(values, context_length=262145)
    check_against_transformers(values, context_length=262144)


@pytest.mark.parametrize(
    "scaling",
    [
        yarn(),
        yarn(attention_factor=1.3),
        yarn(beta_fast=8),
        yarn(beta_slow=3.5),
        yarn(truncate=False),
        yarn(mscale=0.7),
        yarn(mscale=1.0, mscale_all_dim=0.6),
        yarn(factor=None),
        rope("yarn", factor=4.0),
        longrope(32, 512),
        longrope(32, 512, factor=16.0),
        longrope(32, 512, attention_factor=1.5),
        rope("linear", factor=2.5),
    ],
    ids=str,
)
def test_each_optional_rope_parameter(scaling):
    check_against_transformers(tiny("llama-64", **scaling))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    kind=st.sampled_from(["qwen2", "qwen3", "llama", "mistral", "qwen2_moe", "qwen3_moe"]),
    keys=st.fixed_dictionaries(
        {},
        optional={
            "head_dim": st.sampled_from([16, 64]),
            "use_sliding_window": st.booleans(),
            "sliding_window": st.sampled_from([5, 4096]),
            "max_window_layers": st.integers(0, 5),
            "attention_bias": st.booleans(),
            "tie_word_embeddings": st.booleans(),
            "norm_topk_prob": st.booleans(),
            "decoder_sparse_step": st.integers(1, 3),
            "rms_norm_eps": st.sampled_from([1e-5, 1e-3]),
            "rope_theta": st.sampled_from([500, 1e6]),
            "max_position_embeddings": st.integers(64, 5000),
            "rope_scaling": st.sampled_from([None, {"type": "linear", "factor": 2.0}, {"type": "yarn", "factor": 3.0}]),
        },
    ),
)
def test_any_mix_of_keys_and_defaults_agrees(kind, keys):
    required = {k: v for k, v in BASE.items() if k not in ("rms_norm_eps", "max_position_embeddings")}
    experts = {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    check_against_transformers({**required, **experts, "model_type": kind, "num_hidden_layers": 4, **keys})


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from([0, 1, 1e-40, 1e29]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["factor", "type", "x"]), inner),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=1500, deadline=None)
@given(data=st.data(), value=JSON)
def test_a_damaged_value_is_parsed_or_refused_and_never_a_crash(data, value):
    values = json.loads(json.dumps(tiny(data.draw(st.sampled_from(list(CASES))))))
    section = values.get("rope_parameters", values) if data.draw(st.booleans()) else values
    key = data.draw(st.sampled_from(sorted(section)))
    section[key] = value
    try:
        positions = parse(values).positions
    except mobius.Refused as error:
        assert all(problem.cause and problem.fix for problem in error.problems)
    else:
        assert np.isfinite(positions.rope.frequencies(positions.default_length)).all()


NEW = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
OLD = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 128}
SPELLINGS = [
    {"rope_theta": 5000, "rope_scaling": OLD, "torch_dtype": "bfloat16"},
    {"rope_theta": 5000.0, "rope_scaling": {**OLD, **NEW}, "rope_parameters": None, "dtype": None},
    {"rope_theta": 5000.0, "rope_parameters": NEW, "rope_scaling": None, "torch_dtype": "float32"},
    {"rope_theta": None, "rope_parameters": {**OLD, "rope_theta": 5000, "beta_fast": None}, "dtype": "float16"},
    {"rope_theta": 5000, "rope_scaling": NEW, "sliding_window": 7, "max_window_layers": 0, "attention_bias": None},
]


@pytest.mark.parametrize("spelling", SPELLINGS, ids=str)
def test_every_spelling_gives_the_same_bytes(case, spelling, tmp_path):
    source = shutil.copytree(case("rope-yarn"), tmp_path / "source")
    mobius.export(source, tmp_path / "clean", features=PAGED)
    edit_json(source / "config.json", drop=["rope_parameters", "dtype", "layer_types"], **spelling)
    mobius.export(source, tmp_path / "respelled", features=PAGED)
    assert contents(tmp_path / "respelled") == contents(tmp_path / "clean")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama-64", rope("dynamic", factor=2.0), "dynamic"),
        ("llama-64", rope("default", mrope_section=[8, 12, 12]), "mrope_section"),
        ("llama-64", yarn(extrapolation_factor=2), "extrapolation_factor"),
        ("llama-64", {"rope_parameters": {"factor": 4.0}}, "no rope_type"),
        ("llama-64", {"rope_scaling": {"type": "linear", "factor": 2}}, "would drop the rope_theta"),
        ("llama-64", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama-64", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama-64", longrope(31, 512), "short_factor"),
        ("llama-64", {"sliding_window": 7}, "sliding_window"),
        ("llama-64", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("deepseek-v3", {"num_attention_heads": 1 << 22, "num_key_value_heads": 1 << 22}, "1,024"),
        ("llama-64", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama-64", {"head_dim": 40}, "head size is 40"),
        ("llama-64", {"head_dim": 512}, "head size is 512"),
        ("llama-64", {"num_key_value_heads": 3}, "3 key/value heads"),
        ("llama-64", {"num_hidden_layers": 10**9}, "1,024"),
        ("llama-64", {"max_position_embeddings": 10**12}, "16,777,216"),
        ("llama-64", {"hidden_size": "128"}, "hidden_size"),
        ("qwen2-64", {"layer_types": ["sliding_attention", "full_attention"]}, "window is off"),
        ("qwen2-64", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ("phi3-partial-rotary", rope("default", partial_rotary_factor=0.4), "RoPE covers 25"),
        ("deepseek-v3", {"index_topk": 2048}, "sparse attention indexer"),
        ("deepseek-v3", {"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention indexer"),
        ("deepseek-v3", {"scoring_func": "sqrtsoftplus"}, "sqrtsoftplus"),
        ("deepseek-v3", {"topk_method": "hash"}, "hash"),
        ("deepseek-v3", {"n_group": 3}, "n_group"),
        ("deepseek-v3", {"kv_lora_rank": 1024}, "head size is 1040"),
        ("deepseek-v3", {"qk_rope_head_dim": 8, "kv_lora_rank": 72}, "RoPE covers 8"),
        ("deepseek-v2-lite", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3-moe", {"moe_intermediate_size": 60}, "moe_intermediate_size is 60"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(name, changes, words):
    assert words in refusal(tiny(name, **changes))


def test_null_is_false_where_transformers_reads_it_so():
    assert not check_against_transformers(tiny("deepseek-v3", norm_topk_prob=None)).layers[1].mlp.router.normalize
    assert check_against_transformers(tiny("deepseek-v3")).layers[1].mlp.router.normalize


def test_one_length_sets_the_tables_and_the_context(case, tmp_path):
    import onnx

    mobius.export(case("qwen3-64"), tmp_path, features=PAGED, context_length=300)
    config = json.loads((tmp_path / "genai_config.json").read_text())
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    assert config["model"]["context_length"] == config["search"]["max_length"] == 300
    assert [list(x.dims) for x in graph.initializer if x.name.startswith("rope.")] == [[300, 32]] * 2


def test_a_longer_context_needs_yarn(case, tmp_path):
    source = shutil.copytree(case("qwen3-64"), tmp_path / "source")
    edit_json(source / "config.json", max_position_embeddings=100)
    with pytest.raises(mobius.Refused, match=r"--yarn FACTOR \(at least 4\)"):
        mobius.export(source, tmp_path / "out", context_length=400)
    assert mobius.export(source, tmp_path / "out", features=PAGED, ep="cpu", yarn=4).context_length == 400
    reference = load_reference(source, **yarn(factor=4.0, original_max_position_embeddings=100))
    assert max(errors(graph_trace(tmp_path / "out"), reference_trace(reference)).values()) < 2e-5
    assert "already scales" in refusal(tiny("rope-llama3"), yarn=2)


def test_yarn_stretches_qwen3_as_its_model_card_does():
    positions = parse(tiny("qwen3-64", max_position_embeddings=40960), yarn=4).positions
    assert (positions.rope.original_length, positions.default_length) == (32768, 131072)


def test_longrope_past_its_original_length_takes_the_long_factors(case, tmp_path):
    source = shutil.copytree(case("rope-longrope"), tmp_path / "source")
    edit_json(source / "config.json", **longrope(32, 32))  # every traced sequence is longer than this
    assert mobius.export(source, tmp_path / "out", dry_run=True).context_length == 32
    summary = mobius.export(source, tmp_path / "out", features=PAGED, ep="cpu", context_length=1024)
    assert "long factors always apply" in summary.notes[0]
    assert max(errors(graph_trace(tmp_path / "out"), reference_trace(load_reference(source))).values()) < 2e-5
