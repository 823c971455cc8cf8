"""A mixture of experts, on ONNX Runtime's MoE op.

That op routes in one way: the softmax of the logits that it is given, then the top k, renormalized or not. Each router
here hands it logits for which that picks the right experts in the right proportions, and a factor for its output.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from mobius.components.dtypes import DType
from mobius.components.experts import mix_experts
from mobius.components.linear import project
from mobius.components.mlp import MLP
from mobius.components.tensors import Weight, take_rows

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

_NEVER = -1e4  # a logit with no share in any softmax, and finite in f16


@dataclass(frozen=True)
class Router:
    """The top `chosen` experts by softmax, from the `chosen_groups` groups whose best expert scores highest."""

    experts: int
    chosen: int
    normalize: bool
    groups: int = 1
    chosen_groups: int = 1

    def route(self, g: Graph, x: Value, hidden: int) -> tuple[Value, Value | None]:
        """The MoE op's logits, and each token's factor if it is not 1."""
        logits = project(g["gate"], x, g.weight("gate.weight", self.experts, hidden))
        if self.chosen_groups == self.groups:
            return logits, None
        grouped = g.op.Reshape(g.cast(logits, DType.F32), [0, self.groups, -1])
        _, best = g.op.TopK(g.op.ReduceMax(grouped, [2]), [self.chosen_groups], axis=1, outputs=2)
        is_best = g.op.Equal(best, list(range(self.groups)))
        is_open = g.op.Unsqueeze(g.op.ReduceMax(g.cast(is_best, DType.F32), [1], keepdims=0), [2])
        closed = g.op.Mul(g.op.Sub(g.constant(1.0, DType.F32), is_open), g.constant(_NEVER, DType.F32))
        masked = g.cast(g.op.Reshape(g.op.Add(grouped, closed), [0, -1]), g.dtype)
        assert not self.normalize
        # The op's softmax covers the open groups only, so scale by their share of the whole.
        shares = g.op.Reshape(g.op.Softmax(g.cast(logits, DType.F32)), [0, self.groups, -1])
        return masked, g.op.ReduceSum(g.op.Reshape(g.op.Mul(shares, is_open), [0, -1]), [1])


@dataclass(frozen=True)
class SigmoidRouter(Router):
    """Sigmoid scores in f32. A bias steers the choice, not the weights. A group scores the sum of its best two."""

    def route(self, g: Graph, x: Value, hidden: int) -> tuple[Value, Value | None]:
        gate = g["gate"]
        logits = project(gate, g.cast(x, DType.F32), gate.weight("weight", self.experts, hidden, dtype=DType.F32))
        bias = gate.store("bias", gate.weight("e_score_correction_bias", self.experts, dtype=DType.F32))
        log_weights = g.contrib.MoEGroupRouter(
            logits,
            bias,
            top_k=self.chosen,
            n_group=self.groups,
            topk_group=self.chosen_groups,
            group_topk=2,
            router_sentinel=_NEVER,
        )
        # The softmax of these logarithms is the weights over their sum.
        return g.cast(log_weights, g.dtype), None if self.normalize else g.op.ReduceSum(g.op.Exp(log_weights), [1])


@dataclass(frozen=True)
class Experts:
    hidden: int
    inner: int
    router: Router
    scale: float = 1.0  # of the routed experts' sum
    shared: MLP | None = None  # serves every token
    shared_gate: bool = False

    def emit(self, g: Graph, x: Value) -> Value:
        router = self.router
        logits, factor = router.route(g, g.op.Flatten(x, axis=-1), self.hidden)
        y = mix_experts(
            g["experts"],
            x,
            logits,
            router.experts,
            partial(self._expert, g["experts"]),
            router.chosen,
            router.normalize,
        )
        if factor is not None:
            factor = g.cast(g.op.Mul(factor, g.constant(self.scale, DType.F32)), g.dtype)
            y = g.op.Reshape(g.op.Mul(g.op.Flatten(y, axis=-1), factor), g.op.Shape(x))
        else:
            y = g.scale(y, self.scale)
        if self.shared is None:
            return y
        if self.shared_gate:
            gate = g["shared_expert_gate"]
            share = g.op.Sigmoid(project(gate, x, gate.weight("weight", 1, self.hidden)))
            return g.contrib.GatedAdd(y, self.shared.emit(g["shared_expert"], x), share)
        return g.op.Add(y, self.shared.emit(g["shared_experts"], x))

    def _expert(self, g: Graph, i: int) -> list[Weight]:
        count, hidden, inner = self.router.experts, self.hidden, self.inner
        if "gate_up_proj" not in g:
            shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
            return [g[i].weight(f"{name}_proj.weight", *shape) for name, shape in shapes.items()]
        both, downs = g.weight("gate_up_proj", count, 2 * inner, hidden), g.weight("down_proj", count, hidden, inner)
        return [
            *(take_rows(both, (2 * i + half) * inner, inner) for half in (0, 1)),
            take_rows(downs, i * hidden, hidden),
        ]
