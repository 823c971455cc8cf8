"""Checkpoints that are quantized already. The reference is transformers on a plain checkpoint of the same values."""

import json
import shutil
from functools import cache

import make_packings
import numpy as np
import onnx
import pytest
import torch
from checkpoints import CASES, QWEN3, edit_json, edit_tensors, make_checkpoint
from processes import measured
from quantizers import SCHEMES, Recipe, pack, prequantize, round_weight, settings
from safetensors.torch import load_file, save_file
from test_parity import F32_BOUND, LOWERED_BOUND, lowered, worst
from test_parity_cuda import check_engine, check_error
from traces import SEQUENCES, load_reference, regrets

import mobius
from mobius.components.tensors import Weight
from mobius.exporter.checkpoint import Checkpoint
from mobius.exporter.prequantized import parse_scheme
from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.source import Source
from mobius.exporter.weights import Weights

PAGED = ["paged-attention"]
UP = "model.layers.1.mlp.up_proj."
FP8, INTEGER = "MatMulBlockQuantizedFp8Weight", "MatMulNBits"


@pytest.fixture(scope="module")
def quantized(case, tmp_path_factory):
    """The packed and the plain folder. Shared between tests."""
    return cache(lambda name, scheme: prequantize(case(name, on_grid=True), tmp_path_factory.mktemp(scheme), scheme))


def nodes(package):
    return onnx.load(package / "model.onnx", load_external_data=False).graph.node


def ops(package):
    return {node.op_type for node in nodes(package)}


whole = Weight.whole


def read_layer(folder, recipe, tensors, shape):
    save_file({f"layer.{key}": x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")
    source = Source.locate(folder)
    scheme = parse_scheme(json.loads(json.dumps({"quantization_config": settings(recipe)})), source)
    ledger = Weights(Checkpoint(source), scheme, None, False).open()
    weight = ledger.take("layer.weight", tuple(shape))
    ledger.close([])
    return weight


def as_kernels_see(matrix, columns):
    form = matrix.format

    def fields(weight):
        x = whole(weight)
        return (np.dstack([x & 15, x >> 4]).reshape(len(x), -1) if form.bits == 4 else x).astype(np.float32)

    def spread(x):
        return x.repeat(form.block, axis=1)[:, :columns]

    zeros = spread(fields(matrix.zeros)) if matrix.zeros else 0 if form.kind == "fp8" else 2 ** (form.bits - 1)
    return (fields(matrix.codes) - zeros) * spread(whole(matrix.scales))


@pytest.mark.parametrize("name", make_packings.PINNED)
def test_a_layer_that_the_formats_own_library_packed(name, tmp_path):
    recipe, saved = make_packings.PINNED[name], load_file(make_packings.FILE)
    theirs = {key.removeprefix(f"{name}."): x for key, x in saved.items() if key.startswith(f"{name}.")}
    widened = theirs.pop("widened").float().numpy()
    np.testing.assert_array_equal(whole(read_layer(tmp_path, recipe, theirs, widened.shape)), widened)
    *parts, values = make_packings.sample(recipe)
    np.testing.assert_array_equal(values, widened)
    torch.testing.assert_close(pack(recipe, *parts), theirs, rtol=0, atol=0)


ODD = {
    "group-96": Recipe("gptq", block=(1, 96), symmetric=False),
    "group-256": Recipe("awq", block=(1, 256), symmetric=False),
    "group-8": Recipe("ct", block=(1, 8)),
    "awq-symmetric": Recipe("awq"),
    "fp8-small-block": Recipe("fp8", "fp8", (64, 64)),
}


@pytest.mark.parametrize("name", SCHEMES | ODD)
def test_widening_and_repacking_round_nothing(name, tmp_path):
    """Scales use all their bits, zero points their whole range, and the last row and column of blocks are partial."""
    recipe, shape = (SCHEMES | ODD)[name], (200, 416)
    torch.manual_seed(0)
    codes, scales, zeros, groups, _ = round_weight(torch.randn(shape), recipe)
    scales = (scales * torch.randn_like(scales)).to(torch.float32 if recipe.method == "fp8" else recipe.dtype).float()
    zeros = zeros if recipe.symmetric else torch.randint_like(zeros, 2**recipe.bits)
    at = torch.arange(shape[0])[:, None] // (recipe.block[0] or shape[0]), groups
    values = ((codes.float() - (0 if zeros is None else zeros[at])) * scales[at]).numpy()
    weight = read_layer(tmp_path, recipe, pack(recipe, codes, scales, zeros, groups), shape)
    np.testing.assert_array_equal(whole(weight), values)
    np.testing.assert_array_equal(weight.read(slice(125, 133), slice(61, 259)), values[125:133, 61:259])
    assert (weight.stored is None) == (recipe.act_order or name in ("group-8", "fp8-small-block"))
    if weight.stored:
        np.testing.assert_array_equal(as_kernels_see(weight.stored, shape[1]), values)
        if recipe.symmetric and recipe.bits != "fp8":  # what the fast CUDA kernel takes
            assert (weight.stored.format.block, weight.stored.zeros) == (32, None)


MODELS = [
    *(("qwen2-64", scheme) for scheme in SCHEMES),
    *(("qwen3-moe", x) for x in ("fp8-block", "awq", "gptq", "ct-w4a16-asym", "ct-fp8-channel")),
    *(("deepseek-v3", scheme) for scheme in ("fp8-block", "gptq-v2-asym", "gptq-act-order")),
    ("qwen2-moe", "gptq-asym"),
    ("phi3-partial-rotary", "awq"),
]


@pytest.mark.parametrize(("name", "scheme"), MODELS)
def test_a_cuda_package_keeps_the_codes_and_matches(quantized, name, scheme, tmp_path):
    (packed, plain), recipe = quantized(name, scheme), SCHEMES[scheme]
    dtype = "f16" if recipe.dtype == torch.float16 else "bf16"
    assert worst(lowered(packed, tmp_path, features=PAGED), plain, dtype) < LOWERED_BOUND
    assert json.loads((tmp_path / "cuda/mobius.json").read_text())["options"]["dtype"] == dtype
    expected = set() if recipe.act_order else {FP8 if recipe.bits == "fp8" else INTEGER}
    if "moe" in name or "deepseek" in name:
        no_kernel = scheme in ("ct-w4a16-asym", "gptq-v2-asym")  # groups of 16; one group to a row
        expected.add("MoE" if recipe.act_order or recipe.bits == "fp8" or no_kernel else "QMoE")
    assert ops(tmp_path / "cuda") & {FP8, INTEGER, "MoE", "QMoE"} == expected


def test_a_cache_is_measured_on_the_stored_codes_as_on_their_values(quantized, tmp_path):
    scales = []
    for source in quantized("qwen3-128", "awq"):
        mobius.export(source, tmp_path / source.name, features=PAGED, kv_cache="int8")
        graph = onnx.load(tmp_path / source.name / "model.onnx").graph
        names = {name for node in graph.node if node.op_type == "PagedAttention" for name in node.input}
        stored = (x for x in graph.initializer if x.name in names and x.data_type == onnx.TensorProto.FLOAT)
        scales.append(np.concatenate([onnx.numpy_helper.to_array(x).ravel() for x in stored]))
    assert 0 < np.linalg.norm(scales[0] - scales[1]) < 0.03 * np.linalg.norm(scales[1])


def test_f16_scales_do_not_outvote_bf16_weights(quantized, tmp_path):
    def to_bf16(tensors):
        tensors.update({name: x.bfloat16() for name, x in tensors.items() if name.endswith(".weight")})

    source = shutil.copytree(quantized("qwen2-64", "gptq")[0], tmp_path / "in")
    edit_tensors(source, to_bf16)
    assert mobius.export(source, tmp_path / "out", dry_run=True).dtype == "bf16"


@pytest.mark.parametrize(("name", "scheme"), [("qwen3-moe", "awq"), ("deepseek-v3", "fp8-block")])
def test_quantize_none_gives_the_plain_checkpoints_package(quantized, name, scheme, tmp_path):
    for source in quantized(name, scheme):
        mobius.export(source, tmp_path / source.name, features=PAGED, quantize="none")
    for file in ("model.onnx", "model.onnx.data"):
        assert (tmp_path / "packed" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("qwen2-64", "awq"), ("qwen2-64", "gptq-8"), ("qwen3-moe", "gptq"), ("deepseek-v3", "fp8-block")],
)
def test_a_cpu_package_generates(quantized, name, scheme, tmp_path):
    """The CPU has no FP8 kernel, and its integer kernel rounds the activations to int8."""
    packed, plain = quantized(name, scheme)
    mobius.export(packed, tmp_path, features=PAGED, ep="cpu")
    prompt = SEQUENCES[1].tolist()
    found = regrets(load_reference(plain), prompt, Engine(tmp_path).generate([prompt], Sampling(16, 16))[0])
    assert len(found) == 16
    assert (found == 0).sum() >= 14
    assert (INTEGER in ops(tmp_path)) == (scheme != "fp8-block")
    assert scheme != "fp8-block" or worst(tmp_path, plain) < F32_BOUND


def test_the_tensors_say_which_layers_are_quantized(case, tmp_path):
    def chosen(name):
        return any(part in name for part in ("lm_head", "embed_tokens", "k_proj", "1.mlp.up_proj"))

    packed, plain = prequantize(case("qwen3-128"), tmp_path, "ct-w4a16", chosen)
    assert worst(lowered(packed, tmp_path, features=PAGED), plain, "bf16") < LOWERED_BOUND
    assert sum(node.op_type == INTEGER for node in nodes(tmp_path / "cuda")) == 4


def old_gptq(folder):
    edit_json(folder / "config.json", drop=["quantization_config"])
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": false, "sym": true}')
    edit_tensors(folder, lambda tensors: tensors.update({UP + "bias": torch.zeros(192).half()}))


def old_awq(folder):
    edit_json(folder / "config.json", drop=["quantization_config"])
    (folder / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}')


def static_groups(folder):
    changes = {"desc_act": True, "static_groups": True, "dynamic": {"-:lm_head": {}, "model.embed_tokens": {}}}
    edit_json(folder / "config.json", quantization_config=settings(SCHEMES["gptq"]) | changes)


def auto_fp8(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    scalars = {UP + "input_scale": torch.tensor(3.0)}
    edit_tensors(folder, lambda x: x.update(scalars, **{k: v[0].float() for k, v in x.items() if "weight_scale" in k}))


@pytest.mark.parametrize(
    ("scheme", "change"), [("gptq", old_gptq), ("awq", old_awq), ("gptq", static_groups), ("ct-fp8-tensor", auto_fp8)]
)
def test_other_ways_to_save_give_the_same_package(quantized, scheme, change, tmp_path):
    sources = [quantized("qwen2-64", scheme)[0], tmp_path / "source"]
    change(shutil.copytree(*sources))
    for index, source in enumerate(sources):
        mobius.export(source, tmp_path / f"{index}")
    for file in ("model.onnx", "model.onnx.data"):
        assert (tmp_path / "0" / file).read_bytes() == (tmp_path / "1" / file).read_bytes()


def groups(*changes):
    weights = settings(SCHEMES["ct-w4a16"])["config_groups"]["group_0"]["weights"]
    return {"config_groups": {f"group_{i}": {"weights": weights | change} for i, change in enumerate(changes)}}


@pytest.mark.parametrize(
    ("scheme", "changes", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"quant_method": ["awq"]}, "does not read"),
        ("awq", {"version": "GEMV"}, "GEMV"),
        ("awq", {"version": "marlin"}, "marlin"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, "bits is 8"),
        ("awq", {"group_size": 0}, "group_size is 0"),
        ("awq", {"group_size": 32}, "scales has shape"),
        ("awq", {"quant_method": "gptq"}, "qweight has shape"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"bits": 8}, "qweight has shape"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ("gptq", {"rotation": "hadamard"}, "hadamard"),
        ("gptq", {"quant_method": "fp8"}, "weight is missing"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
        ("fp8-block", {"weight_block_size": [128]}, "weight_block_size"),
        ("fp8-block", {"weight_block_size": [64, 64]}, "weight_scale_inv has shape"),
        ("fp8-block", {"quant_method": "awq"}, "stored as F8_E4M3"),
        ("ct-w4a16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("ct-w4a16", {"format": "int-quantized"}, "int-quantized"),
        ("ct-w4a16", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("ct-w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("ct-w4a16", groups({}, {"num_bits": 8}), "one scheme"),
        ("ct-w4a16", groups(), "one scheme"),
        ("ct-w4a16", groups({"strategy": "tensor_group"}), "tensor_group"),
        ("ct-w4a16", groups({"symmetric": False}), "weight_zero_point is missing"),
        ("ct-w4a16", groups({"actorder": "group"}), "weight_g_idx is missing"),
        ("ct-w4a16-asym", groups({"group_size": 16}), "weight_zero_point has no place"),
    ],
    ids=str,
)
def test_settings_that_are_refused(quantized, scheme, changes, named, tmp_path):
    source = shutil.copytree(quantized("qwen2-64", scheme)[0], tmp_path / "source")
    edit_json(source / "config.json", quantization_config=settings(SCHEMES[scheme]) | changes)
    with pytest.raises(mobius.Refused, match=named):
        mobius.export(source, tmp_path / "out", dry_run=True)


def test_mlx_and_a_second_rounding_are_refused(quantized, tmp_path):
    with pytest.raises(mobius.Refused, match="MLX"):
        parse_scheme(dict.fromkeys(["quantization", "quantization_config"], {"bits": 4}), Source.locate(tmp_path))  # noqa: RUF024
    with pytest.raises(mobius.Refused, match="round it again"):
        mobius.export(quantized("qwen2-64", "awq")[0], tmp_path / "out", quantize="int4")


def test_published_settings_are_read(shared, tmp_path):
    expected = {
        "deepseek-v3": ("fp8", 8, 128, 128, True, False),
        "qwen3-32b-fp8": ("fp8", 8, 128, 128, True, False),
        "qwen2.5-7b-instruct-awq": ("awq", 4, 1, 128, False, False),
        "hunyuan-7b-instruct-gptq-int4": ("gptq", 4, 1, 128, True, False),
    }
    for name, fields in expected.items():
        scheme = parse_scheme(json.loads((shared / f"configs/{name}.json").read_text()), Source.locate(tmp_path))
        assert tuple(vars(scheme).values()) == fields


def spoil(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor).view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize("quantize", [None, "none"])
@pytest.mark.parametrize(
    ("scheme", "tensor", "change", "message"),
    [
        ("fp8-block", "weight", spoil(0x7F), "weight holds NaN"),
        ("fp8-block", "weight", spoil(0xFF), "weight holds NaN"),
        ("fp8-block", "weight", lambda x: x.float().to(torch.float8_e5m2), "weight is stored as F8_E5M2"),
        ("fp8-block", "weight", lambda x: x.bfloat16(), "weight_scale_inv has no place"),
        ("fp8-block", "weight_scale_inv", spoil(float("inf")), "weight_scale_inv holds NaN or inf"),
        ("fp8-block", "weight_scale_inv", lambda x: x.to(torch.uint8), "weight_scale_inv is stored as U8"),
        ("awq", "scales", spoil(float("nan")), "scales holds NaN"),
        ("awq", "scales", spoil(6e4), ".* overflow"),
        ("awq", "qweight", lambda x: x.float(), "qweight is stored as F32"),
        ("gptq", "qzeros", lambda x: x + 0x11111111, "qzeros holds zero points that are not symmetric"),
        ("gptq", "g_idx", spoil(1), "g_idx names a group"),
        ("gptq-act-order", "g_idx", spoil(-1), "g_idx names a group"),
        ("gptq", "bias", lambda _: torch.ones(192).half(), "bias is not zero"),
    ],
)
def test_a_bad_tensor_is_named(quantized, scheme, tensor, change, message, quantize, tmp_path):
    source = shutil.copytree(quantized("qwen2-64", scheme)[0], tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update({UP + tensor: change(tensors.get(UP + tensor))}))
    with pytest.raises(mobius.MobiusError, match=UP + message):
        mobius.export(source, tmp_path / "out", quantize=quantize)
    assert not (tmp_path / "out").exists()


def test_act_order_that_the_config_denies_is_not_repacked(quantized, tmp_path):
    packed, plain = quantized("qwen2-64", "gptq-act-order")
    source = shutil.copytree(packed, tmp_path / "source")
    edit_json(source / "config.json", quantization_config=settings(SCHEMES["gptq-act-order"]) | {"desc_act": False})
    with pytest.raises(mobius.MobiusError, match=r"(?s)g_idx reorders.*--quantize none"):
        mobius.export(source, tmp_path / "out")
    mobius.export(source, tmp_path / "out", ep="cpu", quantize="none")
    assert worst(tmp_path / "out", plain) < F32_BOUND
    assert mobius.export(source, tmp_path / "narrow", features=PAGED, quantize="none", kv_cache="int8").kv_cache


def test_a_large_layer_streams(tmp_path):
    """Each of the MLP's matrices would take 270 MB in f32."""
    inner, source = 1 << 16, make_checkpoint(tmp_path / "source", **QWEN3, hidden_size=1024, num_hidden_layers=1)
    packed, _ = prequantize(source, tmp_path, "awq", lambda name: "mlp" in name)
    edit_json(packed / "config.json", intermediate_size=inner)

    def grow(tensors):
        for name, x in tensors.items():
            if "mlp" in name:
                axis = 0 if "down" in name else 1
                tensors[name] = x.index_select(axis, torch.arange(x.shape[axis] * inner // 192) % x.shape[axis])

    edit_tensors(packed, grow)
    for options in ([], ["--quantize", "none"]):
        result = measured("export", packed, tmp_path / "out", *options)
        assert not result["code"], result["stderr"]
        assert result["peak_mb"] < 300


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(("name", "scheme"), [*MODELS, ("qwen3-moe", "gptq-8"), ("qwen3-moe", "gptq-8-asym")])
def test_cuda_kernels_on_the_stored_codes(quantized, name, scheme, dtype, tmp_path):
    packed, plain = quantized(name, scheme)
    mobius.export(packed, tmp_path / "paged", features=PAGED, dtype=dtype)
    check_error(plain, dtype, tmp_path / "paged")
    check_engine(plain, dtype, tmp_path / "paged")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_cuda_experts_with_zero_points_in_groups_of_128(dtype, tmp_path):
    """As in published AWQ and GPTQ checkpoints, where a row has several such groups."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 768}
    packed, plain = prequantize(
        make_checkpoint(tmp_path / "in", **CASES["qwen3-moe"] | sizes), tmp_path, "gptq-v2-asym"
    )
    mobius.export(packed, tmp_path / "paged", features=PAGED, dtype=dtype)
    assert b"QMoE" in (tmp_path / "paged/model.onnx").read_bytes()
    check_error(plain, dtype, tmp_path / "paged")
    check_engine(plain, dtype, tmp_path / "paged")
