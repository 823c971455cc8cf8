"""The experts' weights, in the layouts of ONNX Runtime's fused ops, and the one node that runs them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mobius.components.linear import encode
from mobius.components.quantize import Format, Quantized, combine
from mobius.components.tensors import Weight, cast, concatenate, interleave

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

Expert = Sequence[Weight]  # gate, up and down


def mix_experts(g: Graph, x: Value, logits: Value, experts: Sequence[Expert], chosen: int, normalize: bool) -> Value:
    attributes: dict[str, Any] = {"k": chosen, "normalize_routing_weights": int(normalize), "swiglu_fusion": 1}
    attributes |= {"activation_type": "swiglu", "activation_alpha": 1.0, "activation_beta": 0.0}

    def store(name: str, weight: Weight) -> Value:
        return g.store(name, replace(weight, view=(len(experts), weight.rows // len(experts), weight.columns)))

    matrices = [weight for expert in experts for weight in expert]
    # The released CUDA build of QMoE has no FP8. int8 is the same size, and more precise.
    codes = [quantized for weight in matrices if (quantized := encode(g, weight, sensitive=g.weight_format == "fp8"))]
    if len(codes) < len(matrices) or not all(_qmoe_takes(quantized, codes[0].format) for quantized in codes):
        gate_up, down = store("gate_up", _alternating(matrices)), store("down", _downs(matrices))
        return g.contrib.MoE(x, logits, gate_up, None, down, **attributes)

    inputs, zeros = [], []
    for name, layer in (("gate_up", combine(_alternating, codes)), ("down", combine(_downs, codes))):
        inputs += [store(f"{name}.codes", layer.codes), store(f"{name}.scales", cast(layer.scales, g.dtype)), None]
        zeros.append(layer.zeros and store(f"{name}.zeros", layer.zeros))
    attributes |= {
        "expert_weight_bits": codes[0].format.bits,
        "block_size": codes[0].format.block,
        "weights_prepacked": 0,
    }
    return g.contrib.QMoE(x, logits, *inputs, None, None, None, *zeros, **attributes)


def _qmoe_takes(matrix: Quantized, form: Format) -> bool:
    """One integer format for all. On CUDA, zero points need blocks of 32 or more, and fail with one block to a row."""
    whole_bytes = not form.asymmetric or matrix.scales.columns % 2 == 0
    return matrix.format == form and form.kind != "fp8" and form.block >= 32 and whole_bytes


def _alternating(matrices: Sequence[Weight]) -> Weight:
    return interleave(concatenate(matrices[0::3]), concatenate(matrices[1::3]))


def _downs(matrices: Sequence[Weight]) -> Weight:
    return concatenate(matrices[2::3])
