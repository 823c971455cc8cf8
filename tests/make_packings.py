"""Writes packings.safetensors: one small layer in each scheme, as the format's own library packs and widens it.

Put these on the path first (`pip install --no-deps --target`): autoawq, auto-gptq, compressed-tensors and loguru.
The file's metadata has their versions.
"""

import sys
import types
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from quantizers import SCHEMES, round_weight, settings
from safetensors.torch import save_file

FILE = Path(__file__).with_name("packings.safetensors")
# Groups are small, to keep the file small. None of these libraries writes the schemes that are left out.
PINNED = {
    name: replace(recipe, block=(1, 32)) if recipe.block in ((1, 64), (1, 128)) else recipe
    for name, recipe in SCHEMES.items()
    if name not in ("awq-32", "gptq-v2-asym", "fp8-block", "ct-w4a16-act-order")
}


def sample(recipe):
    shape = {(128, 128): (4, 160), (None, None): (4, 32), (1, None): (32, 32)}.get(recipe.block, (32, 64))
    return round_weight(torch.from_numpy(np.random.RandomState(0).randn(*shape)).float(), recipe)


def linear(values):
    layer = torch.nn.Linear(*values.T.shape, bias=False)
    layer.weight.data = values.half()
    return layer


def awq(recipe, scales, zeros, groups, values):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer = WQLinear_GEMM.from_linear(linear(values), 4, recipe.block[1], scales=scales.T, zeros=zeros.T)
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, recipe.block[1]).T


def gptq(recipe, scales, zeros, groups, values):
    import transformers.pytorch_utils  # noqa: F401
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    layer = QuantLinear(recipe.bits, recipe.block[1] or -1, *values.T.shape, False)
    layer.pack(linear(values), scales, zeros.float(), groups.int())
    return layer.state_dict(), layer(torch.eye(values.shape[1]).half()).T


def ct(recipe, scales, zeros, groups, values):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config = settings(recipe)
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    state = {"weight": values, "weight_scale": (scales if recipe.block[0] else scales[0]).bfloat16()}
    if zeros is not None:
        state["weight_zero_point"] = (zeros - 2 ** (recipe.bits - 1)).to(torch.int8)
    tensors = compressor.compress(state, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


if __name__ == "__main__":
    for package in ("awq", "auto_gptq"):  # their __init__ needs an old transformers, and their layers do not
        stub = types.ModuleType(package)
        stub.__path__ = list(find_spec(package).submodule_search_locations)
        sys.modules[package] = stub
    made = {}
    for name, recipe in PINNED.items():
        tensors, widened = {"awq": awq, "gptq": gptq, "ct": ct}[recipe.method](recipe, *sample(recipe)[1:])
        made |= {f"{name}.{key}": x.contiguous().clone() for key, x in {**tensors, "widened": widened}.items()}
    save_file(made, FILE, {library: version(library) for library in ("autoawq", "auto-gptq", "compressed-tensors")})
