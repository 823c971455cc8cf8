"""--quantize and --kv-cache."""

import shutil

import numpy as np
import onnx
import pytest
import quality
import torch
from checkpoints import QWEN3, edit_tensors, make_checkpoint
from onnx.numpy_helper import to_array
from test_parity import LOWERED_BOUND, lowered, worst
from test_parity_cuda import check_engine, check_error
from traces import SEQUENCES, errors, graph_trace, load_reference, reference_trace, regrets
from transformers import DynamicCache

import mobius
from mobius.components.dtypes import DType
from mobius.components.quantize import quantize
from mobius.components.tensors import Weight
from mobius.exporter.runtime.engine import Engine, Sampling

PAGED = ["paged-attention"]
FORMATS = ["int4", "int8", "fp8"]
FAMILIES = [
    "qwen2-64",
    "qwen3-128",
    "phi3-partial-rotary",
    "qwen2-moe",
    "qwen3-moe",
    "deepseek-v2-groups",
    "glm4-moe-lite",
]


whole = Weight.whole


@pytest.mark.parametrize("kind", FORMATS)
def test_each_value_goes_to_its_nearest_code(kind):
    values = np.random.default_rng(0).standard_t(3, (384, 1280)).astype(np.float32)
    values[:128, :128] = 0
    matrix = quantize(Weight("w", values.shape, DType.F32, lambda *tile: values[tile]), kind)
    codes, scales = whole(matrix.codes), whole(matrix.scales).repeat(matrix.format.block, axis=1)
    if kind == "fp8":
        levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().numpy()
        found = codes.astype(np.float32)
    else:
        levels = np.arange(2**matrix.format.bits) - 2 ** (matrix.format.bits - 1)
        found = levels[np.dstack([codes & 15, codes >> 4]).reshape(values.shape) if kind == "int4" else codes]
    best = np.abs(values[::7, :, None] - scales[::7, :, None] * levels).min(-1)
    assert (np.abs(values - found * scales)[::7] <= best + 1e-4 * np.abs(scales[::7])).all()
    np.testing.assert_allclose(np.abs(found * scales).max(), np.abs(values).max(), rtol=1e-6)  # nothing is clipped
    assert (matrix.codes.read(slice(100, 131), slice(3, 9)) == codes[100:131, 3:9]).all()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_cuda_package_is_exact_on_weights_that_the_format_holds(case, name, kind, tmp_path):
    source = case(name, on_grid=True)
    assert worst(lowered(source, tmp_path, features=PAGED, quantize=kind), source, "bf16") < bound(name, kind)
    ops = {node.op_type for node in onnx.load(tmp_path / "cuda/model.onnx", load_external_data=False).graph.node}
    assert {"GatherBlockQuantized", "MatMulBlockQuantizedFp8Weight" if kind == "fp8" else "MatMulNBits"} <= ops
    assert "MoE" not in ops


def bound(name, kind):
    """The CPU's QMoE rounds activations to int8 when the weights have 8 bits."""
    return 0.08 if kind != "int4" and ("moe" in name or "deepseek" in name) else LOWERED_BOUND


def test_the_int4_recipe(case, tmp_path):
    mobius.export(case("qwen3-64"), tmp_path, features=PAGED, quantize="int4")
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    bits = {
        node.input[1]: x.i
        for node in graph.node
        for x in node.attribute
        if x.name == "bits" and "layers.0" not in node.name
    }
    assert bits == {
        "input_ids": 8,
        "lm_head.codes": 8,
        "layers.1.self_attn.q_proj.codes": 4,
        "layers.1.self_attn.k_proj+v_proj.codes": 8,
        "layers.1.self_attn.o_proj.codes": 4,
        "layers.1.mlp.gate_proj+up_proj.codes": 4,
        "layers.1.mlp.down_proj.codes": 4,
    }
    assert [x.name for x in graph.initializer if x.dims[:1] == [320]] == ["lm_head.codes", "lm_head.scales"]


def test_a_wide_model_keeps_q_k_and_v_in_one_product(tmp_path):
    source = make_checkpoint(tmp_path / "source", on_grid=True, **QWEN3, hidden_size=2048, num_hidden_layers=1)
    assert worst(lowered(source, tmp_path, features=PAGED, quantize="int4"), source, "bf16") < LOWERED_BOUND
    graph = onnx.load(tmp_path / "cuda/model.onnx", load_external_data=False).graph
    assert "layers.0.self_attn.q_proj+k_proj+v_proj.codes" in [x.name for x in graph.initializer]


def test_a_shape_that_no_kernel_takes_stays_wide(tmp_path):
    source = make_checkpoint(tmp_path / "source", on_grid=True, **QWEN3, intermediate_size=200)
    assert worst(lowered(source, tmp_path, features=PAGED, quantize="int4"), source, "bf16") < LOWERED_BOUND


def test_what_stays_wide_is_reported(tmp_path):
    source = make_checkpoint(tmp_path / "some", **QWEN3, intermediate_size=200)
    assert "not quantized" in mobius.export(source, tmp_path / "out", quantize="int4", dry_run=True).notes[0]
    source = make_checkpoint(
        tmp_path / "none", "qwen3", head_dim=16, num_attention_heads=2, hidden_size=96, intermediate_size=160
    )
    with pytest.raises(mobius.Refused, match="No matrix can be int4"):
        mobius.export(source, tmp_path / "out", quantize="int4")
    assert mobius.export(source, tmp_path / "out", features=PAGED, kv_cache="int8").kv_cache == "int8"


def test_a_nan_is_not_quantized_away(case, tmp_path):
    source = shutil.copytree(case("qwen3-64"), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3, 5].fill_(float("nan")))
    with pytest.raises(mobius.MobiusError, match=r"layers\.1\.mlp\.up_proj"):
        mobius.export(source, tmp_path / "out", quantize="int4")


CACHE_TYPES = ["int8", "fp8"]


def cache_errors(package, source, kind, runnable=None, dtype="f32", device="cpu"):
    """The logits' error of the package, and of transformers with K and V rounded to `kind` by the package's scales."""
    graph = onnx.load(package / "model.onnx").graph
    scales = {x.name: torch.tensor(to_array(x), device=device) for x in graph.initializer if x.name.endswith(".scales")}

    def rounded(x, scale):
        codes = (x / scale).round().clamp(-127, 127) if kind == "int8" else (x / scale).to(torch.float8_e4m3fn).float()
        return (codes * scale).to(x.dtype)

    class NarrowCache(DynamicCache):
        def update(self, keys, values, layer, *others, **options):
            key_scales, value_scales = (scales[f"layers.{layer}.self_attn.{x}.scales"] for x in ("key", "value"))
            return super().update(rounded(keys, key_scales), rounded(values, value_scales), layer, *others, **options)

    exact = reference_trace(load_reference(source))
    theirs = reference_trace(load_reference(source, dtype, device), cache_type=NarrowCache)
    return errors(graph_trace(runnable or package), exact)["logits"], errors(theirs, exact)["logits"]


@pytest.fixture(scope="module")
def biased(case, tmp_path_factory):
    """As in Qwen2, a few slowly turning channels of K have a bias that dwarfs the others."""

    def add(tensors):
        for name in [name for name in tensors if name.endswith("k_proj.bias")]:
            tensors[name][31::32] = 200
            tensors[name.replace("k_proj", "q_proj")][31::32] = 0
            tensors[name.replace("k_proj.bias", "q_proj.weight")][31::32] = 0

    source = shutil.copytree(case("qwen2-64"), tmp_path_factory.mktemp("biased") / "source")
    edit_tensors(source, add)
    return source


@pytest.mark.parametrize("kind", CACHE_TYPES)
def test_large_key_biases_do_not_swamp_a_narrow_cache(biased, kind, tmp_path):
    runnable = lowered(biased, tmp_path, features=PAGED, kv_cache=kind)
    ours, theirs = cache_errors(tmp_path / "cuda", biased, kind, runnable)
    assert ours <= 1.25 * theirs
    assert ours < {"int8": 0.025, "fp8": 0.06}[kind]  # with one int8 scale for a head, most of K would round to 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cuda", "lowered"]
    assert all(path.is_file() for path in (tmp_path / "cuda").iterdir())


@pytest.mark.parametrize("template", ["", "{{ raise_exception('Start with a system message.') }}"])
def test_calibration_needs_no_chat(case, template, tmp_path):
    source = shutil.copytree(case("qwen3-64"), tmp_path / "source")
    (source / "chat_template.jinja").write_text(template)
    ours, theirs = cache_errors(
        tmp_path / "cuda", source, "int8", lowered(source, tmp_path, features=PAGED, kv_cache="int8")
    )
    assert ours <= 1.25 * theirs < 0.05


def test_a_narrow_cache_is_half_the_size_and_says_when_it_is_slow(tmp_path):
    for heads, slow in ((4, True), (8, False)):
        source = make_checkpoint(tmp_path / f"{heads}", **QWEN3, num_attention_heads=heads)
        summary = mobius.export(source, tmp_path / "out", features=PAGED, kv_cache="fp8", dry_run=True)
        assert summary.cache_bytes_per_token == 2 * 2 * 2 * 64
        assert any("misses the fast CUDA kernel" in note for note in summary.notes) == slow


@pytest.fixture(scope="module")
def prose(smollm2):
    texts = quality.passages(smollm2)
    return texts, quality.reference_logits(smollm2, texts)


@pytest.mark.parametrize(
    ("options", "kl", "megabytes"),
    [({"quantize": "int4"}, 0.157, 108), ({"quantize": "int8"}, 0.005, 170)],
    ids=str,
)
def test_quality_on_a_real_model(smollm2, prose, options, kl, megabytes, tmp_path):
    """int4's bounds are half the KL, and 1.25 times the size, of GenAI's builder in benchmarks/quality.py."""
    mobius.export(smollm2, tmp_path, features=PAGED, ep="cpu", **options)
    assert quality.measure(quality.our_logits(tmp_path, prose[0]), *prose)[0] <= kl
    assert (tmp_path / "model.onnx.data").stat().st_size <= megabytes * 1e6
    assert len(Engine(tmp_path).generate([prose[0][0][:20]], Sampling(4, 4))[0]) == 4


@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"kv_cache": "int8"}, {"kv_cache": "fp8"}], ids=str)
def test_perplexity_on_a_real_model_rises_by_at_most_2_percent(smollm2, prose, options, tmp_path):
    package = lowered(smollm2, tmp_path, features=PAGED, **options)
    assert quality.measure(quality.our_logits(package, prose[0]), *prose)[1] <= 1.02
    shutil.rmtree(tmp_path)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", FAMILIES)
def test_cuda_kernels_on_weights_that_the_format_holds(case, name, kind, dtype, tmp_path):
    source = case(name, on_grid=True)
    mobius.export(source, tmp_path / "paged", features=PAGED, quantize=kind, dtype=dtype)
    check_error(source, dtype, tmp_path / "paged")
    check_engine(source, dtype, tmp_path / "paged")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("kind", CACHE_TYPES)
@pytest.mark.parametrize("name", ["biased", "group-4", "group-4-window", "mistral", "head-96-group-7"])
def test_cuda_kernels_on_a_narrow_cache(case, biased, name, kind, dtype, tmp_path):
    if name.startswith("group-4"):  # which reaches the fast decode kernel
        geometry = {"head_dim": 128, "num_attention_heads": 8, "sliding_window": 7 if "window" in name else None}
        source = make_checkpoint(tmp_path / "source", "mistral", **geometry)
    else:
        source = biased if name == "biased" else case(name)
    mobius.export(source, tmp_path / "out", features=PAGED, kv_cache=kind, dtype=dtype)
    ours, theirs = cache_errors(tmp_path / "out", source, kind, None, dtype, "cuda")
    print("error over transformers' own:", {"logits": round(ours / theirs, 3)})
    assert ours <= 1.25 * theirs
    prompts = [SEQUENCES[0][:250].tolist(), SEQUENCES[1].tolist()]
    replies = Engine(tmp_path / "out", {"engine": {"dynamic_batching": {"num_blocks": 8}}}).generate(
        prompts, Sampling(16)
    )
    found = torch.cat([regrets(load_reference(source), *pair) for pair in zip(prompts, replies, strict=True)])
    assert len(found) > 16
    assert found.max() < {"int8": 0.2, "fp8": 0.48}[kind]
