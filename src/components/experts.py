"""The experts' weights, in the layouts of ONNX Runtime's fused ops, and the one node that runs them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mobius.components.linear import encode
from mobius.components.quantize import Quantized, combine
from mobius.components.tensors import Weight, cast, interleave, stack

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

Expert = Callable[[int], Sequence[Weight]]  # gate, up and down. A model has too many to keep their recipes.


def mix_experts(g: Graph, x: Value, logits: Value, count: int, expert: Expert, chosen: int, normalize: bool) -> Value:
    attributes: dict[str, Any] = {"k": chosen, "normalize_routing_weights": int(normalize), "swiglu_fusion": 1}
    attributes |= {"activation_type": "swiglu", "activation_alpha": 1.0, "activation_beta": 0.0}

    def encoded(index: int) -> list[Quantized | None]:
        """The released CUDA build of QMoE has no FP8. int8 is the same size, and more precise."""
        codes = (encode(g, weight, sensitive=g.weight_format == "fp8") for weight in expert(index))
        return [matrix if matrix and _qmoe_takes(matrix) else None for matrix in codes]

    formats = {matrix.format if matrix else None for index in range(count) for matrix in encoded(index)}
    form = formats.pop() if len(formats) == 1 else None  # one for all, or they stay wide

    @lru_cache(32)  # codes and scales share a pass only while they come from one recipe
    def tensors(index: int) -> dict[str, Weight]:
        if form is None:
            gate, up, down = expert(index)
            return {"gate_up": interleave(gate, up), "down": down}
        *pair, last = filter(None, encoded(index))
        return {
            f"{name}.{part}": weight
            for name, matrix in (("gate_up", combine(lambda both: interleave(*both), pair)), ("down", last))
            for part, weight in (
                ("codes", matrix.codes),
                ("scales", cast(matrix.scales, g.dtype)),
                ("zeros", matrix.zeros),
            )
            if weight
        }

    def store(name: str) -> Value | None:
        return g.store(name, stack(count, lambda index: tensors(index)[name])) if name in tensors(0) else None

    if form is None:
        return g.contrib.MoE(x, logits, store("gate_up"), None, store("down"), **attributes)
    gate_up, down = ([store(f"{name}.{part}") for part in ("codes", "scales", "zeros")] for name in ("gate_up", "down"))
    attributes |= {"expert_weight_bits": form.bits, "block_size": form.block, "weights_prepacked": 0}
    return g.contrib.QMoE(x, logits, *gate_up[:2], None, *down[:2], *[None] * 4, gate_up[2], down[2], **attributes)


def _qmoe_takes(matrix: Quantized) -> bool:
    """On CUDA, zero points need blocks of 32 or more, and fail with one block to a row."""
    form = matrix.format
    return form.kind != "fp8" and form.block >= 32 and (not form.asymmetric or matrix.scales.columns % 2 == 0)
