"""Checkpoints in the published quantized formats. tests/packings.safetensors pins `pack` to their own libraries."""

import shutil
from dataclasses import dataclass

import torch
from checkpoints import edit_json, edit_tensors
from safetensors.torch import load_file


@dataclass(frozen=True)
class Recipe:
    method: str  # awq, gptq, gptq_v2, ct (compressed-tensors) or fp8
    bits: int | str = 4  # or "fp8"
    block: tuple = (1, 64)  # the rows and columns that share a scale; None for all
    symmetric: bool = True
    act_order: bool = False

    @property
    def dtype(self):
        return torch.bfloat16 if self.method in ("ct", "fp8") else torch.float16


SCHEMES = {
    "fp8-block": Recipe("fp8", "fp8", (128, 128)),
    "awq": Recipe("awq", symmetric=False),
    "awq-32": Recipe("awq", block=(1, 32), symmetric=False),
    "gptq": Recipe("gptq", block=(1, 128)),
    "gptq-asym": Recipe("gptq", symmetric=False),
    "gptq-v2-asym": Recipe("gptq_v2", block=(1, 128), symmetric=False),
    "gptq-8": Recipe("gptq", 8, (1, None)),
    "gptq-8-asym": Recipe("gptq", 8, symmetric=False),
    "gptq-act-order": Recipe("gptq", block=(1, 32), symmetric=False, act_order=True),
    "ct-w4a16": Recipe("ct"),
    "ct-w4a16-asym": Recipe("ct", block=(1, 16), symmetric=False),
    "ct-w4a16-act-order": Recipe("ct", block=(1, 32), act_order=True),
    "ct-w8a16": Recipe("ct", 8, (1, None)),
    "ct-fp8-tensor": Recipe("ct", "fp8", (None, None)),
    "ct-fp8-channel": Recipe("ct", "fp8", (1, None)),
    "ct-fp8-block": Recipe("ct", "fp8", (128, 128)),
}


def settings(recipe):
    """config.json's quantization_config."""
    method, (height, width) = recipe.method, recipe.block
    if method == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": recipe.block}
    common = {"bits": recipe.bits, "group_size": width or -1}
    if method == "awq":
        return {"quant_method": "awq", **common, "version": "gemm", "zero_point": not recipe.symmetric}
    if method != "ct":
        flags = {"sym": recipe.symmetric, "desc_act": recipe.act_order}
        return {"quant_method": "gptq", **common, "checkpoint_format": method, **flags}
    fp8 = recipe.bits == "fp8"
    strategy = "tensor" if not height else "block" if height > 1 else "group" if width else "channel"
    weights = {
        "type": "float" if fp8 else "int",
        "num_bits": 8 if fp8 else recipe.bits,
        "symmetric": recipe.symmetric,
        "strategy": strategy,
        "group_size": width if strategy == "group" else None,
        "block_structure": list(recipe.block) if strategy == "block" else None,
        "actorder": "group" if recipe.act_order else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if fp8 else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


def round_weight(weight, recipe):
    """Codes, scales, zero points, each column's group, and the values that they stand for.

    Scales have so few bits that both 16-bit types hold those values, which makes transformers an exact reference.
    """
    generator, (rows, columns) = torch.Generator().manual_seed(weight.numel()), weight.shape
    bands, groups = (
        torch.arange(rows) // (recipe.block[0] or rows),
        torch.arange(columns) // (recipe.block[1] or columns),
    )
    grid = int(bands[-1]) + 1, int(groups[-1]) + 1
    if recipe.act_order:
        groups = groups[torch.randperm(columns, generator=generator)]
    reach, factors = {4: (8, [1, 1.25, 1.5]), 8: (128, [1, 2]), "fp8": (64, [1, 1.25, 1.5, 3.0])}[recipe.bits]
    unit = 2 ** (2.5 * weight.float().std() / reach).log2().round()
    scales = unit * torch.tensor(factors)[torch.randint(len(factors), grid, generator=generator)]
    steps = scales[bands][:, groups]
    if recipe.bits == "fp8":
        codes = (weight / steps).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes, scales, None, groups, codes.float() * steps
    zeros = torch.full(grid, reach)
    if not recipe.symmetric:
        zeros += torch.randint(-reach // 2, reach // 2, grid, generator=generator)
    codes = ((weight / steps).round().long() + zeros[bands][:, groups]).clamp(0, 2 * reach - 1)
    return codes, scales, zeros, groups, (codes - zeros[bands][:, groups]) * steps


def words(fields, bits, order=None):
    """Each row as 32-bit words."""
    each = 32 // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % each)).reshape(len(fields), -1, each)
    return (fields[..., order or list(range(each))] << bits * torch.arange(each)).sum(-1).int()


def pack(recipe, codes, scales, zeros, groups):
    """One layer's tensors."""
    bits, narrow = recipe.bits, scales.to(recipe.dtype)
    if recipe.method == "fp8":
        return {"weight": codes, "weight_scale_inv": scales}
    if bits == "fp8":
        return {"weight": codes, "weight_scale": narrow if recipe.block[0] else narrow[0]}
    if recipe.method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": narrow.T}
    if recipe.method != "ct":
        ones = words(torch.full((1, 32 // bits), int(recipe.method == "gptq")), bits)
        qzeros = words(zeros.T, bits) - ones
        return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": narrow.T, "g_idx": groups.int()}
    tensors = {"weight_packed": words(codes, bits), "weight_scale": narrow, "weight_shape": torch.tensor(codes.shape)}
    if not recipe.symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    return tensors | ({"weight_g_idx": groups.int()} if recipe.act_order else {})


def prequantize(source, folder, scheme_name, chosen=lambda name: "_proj" in name):
    """A quantized copy of a checkpoint, and a plain one with the same values. Stacked experts stay wide."""
    recipe = SCHEMES.get(scheme_name, scheme_name)
    packed, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if tensor.ndim == 2 and chosen(name):
            *parts, values = round_weight(tensor.float(), recipe)
            packed |= {name.removesuffix("weight") + key: x.contiguous() for key, x in pack(recipe, *parts).items()}
            plain[name] = values.to(recipe.dtype)
            assert torch.equal(plain[name].float(), values)
        else:
            packed[name] = plain[name] = tensor.to(recipe.dtype)
    for kind, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(source, folder / kind)
        edit_tensors(folder / kind, lambda old, new=tensors: (old.clear(), old.update(new)))
    edit_json(folder / "packed/config.json", quantization_config=settings(recipe))
    return folder / "packed", folder / "plain"
