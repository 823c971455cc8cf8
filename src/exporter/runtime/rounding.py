"""What a package rounds, done to transformers too, so that `mobius verify` can tell a format's noise from a fault."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mobius.components.dtypes import DType
from mobius.components.quantize import INT_BLOCK
from mobius.exporter.genai_config import MODEL

TORCH_TYPES = {DType.F32: torch.float32, DType.F16: torch.float16, DType.BF16: torch.bfloat16}


@dataclass
class Rounding(TorchFunctionMode):
    """As a context, it rounds the inputs of products and of attention."""

    dtype: DType
    formats: Mapping[str, str]  # of the modules with fewer digits than int8
    int8: bool = False  # the other matrices
    cache: str | None = None
    activations: int = 0  # how many share an int8 scale

    def __bool__(self) -> bool:
        return bool(self.formats or self.int8 or self.cache or self.activations)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and self.activations:
            args = self._in_blocks(args[0], "int8", self.activations), *args[1:]
        elif func is functional.scaled_dot_product_attention and self.cache:
            q, k, v, *rest = args
            turned = torch.hypot(k, k.roll(k.shape[-1] // 2, -1))  # RoPE can put a pair's whole length in one channel
            args = q, _to_8_bits(k, self.cache, _ranges(turned)), _to_8_bits(v, self.cache, _ranges(v)), *rest
        return func(*args, **(kwargs or {}))

    def round_weights(self, model: Any) -> None:
        for name, weight in model.named_parameters():
            module = name.removeprefix("model.").rpartition(".")[0]
            kind = self.formats.get(module, "int8" if self.int8 and not module.endswith("gate") else None)
            if kind and weight.ndim > 1:
                for rows in weight.view(-1, weight.shape[-1]).split(1024):
                    rows.copy_(self._in_blocks(rows, kind))

    def _in_blocks(self, x: torch.Tensor, kind: str, size: int = INT_BLOCK) -> torch.Tensor:
        width = x.shape[-1]
        blocks = functional.pad(x, (0, -width % size)).unfold(-1, size, size)
        largest = blocks.abs().amax(-1, keepdim=True)
        rounded = _to_int4(blocks, TORCH_TYPES[self.dtype]) if kind == "int4" else _to_8_bits(blocks, kind, largest)
        return rounded.flatten(-2)[..., :width]


def package_rounding(package: Path, dtype: DType, rounds_weights: bool, cache: str | None, ran_on: str) -> Rounding:
    """The graph gives each module's format, under names like `layers.0.mlp.gate_proj+up_proj.MatMulNBits_7`."""
    formats: dict[str, str] = {}
    activations = 0
    for node in ir.load(package / MODEL).graph:
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        fp8 = "Fp8" in node.op_type
        if rounds_weights and (fp8 or settings.get("bits", settings.get("expert_weight_bits")) == 4):
            *scope, modules, _ = str(node.name).split(".")
            formats |= {
                ".".join([*scope, module.partition(":")[0]]): "fp8" if fp8 else "int4" for module in modules.split("+")
            }
        if "accuracy_level" in settings or (node.op_type == "QMoE" and ran_on != "cuda"):
            activations = max(activations, settings["block_size"])  # these CPU kernels multiply in int8
    return Rounding(dtype, formats, rounds_weights, cache, activations)


def _ranges(x: torch.Tensor) -> torch.Tensor:
    """Of each channel of a cache, with the room that an export leaves for other texts."""
    largest = x.abs().amax(-2, keepdim=True)
    return 1.5 * largest.maximum(largest.median(-1, keepdim=True).values / 2)


def _to_8_bits(x: torch.Tensor, kind: str, largest: torch.Tensor) -> torch.Tensor:
    step = largest.float().clamp(min=1e-20) / (448 if kind == "fp8" else 127)
    codes = (x / step).to(torch.float8_e4m3fn).float() if kind == "fp8" else (x / step).round()
    return (codes * step).to(x.dtype)


def _to_int4(blocks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The very values that an export must give: a block's largest becomes code -8, and halves round up."""
    x = blocks.to(dtype).float()
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (torch.where(high > -low, high, low) / -8).to(dtype).float()
    return ((x / step + 8.5).nan_to_num().floor().clamp(0, 15) - 8) * step
