"""The graph under construction: onnxscript's builder, scoped to a prefix of the checkpoint's tensor names."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from mobius.components import portable
from mobius.components.dtypes import DType
from mobius.components.initializer import IR_TYPES, StreamedTensor
from mobius.components.tensors import Weight, cast

Value = ir.Value
Shape = Sequence[int | str]
T = TypeVar("T")

CONTRIB = "com.microsoft"
OPSETS = {"": 22, CONTRIB: 1}
IR_VERSION = 10
_TYPES: dict[str, ir.DataType] = {"bool": ir.DataType.BOOL, "int32": ir.DataType.INT32, "int64": ir.DataType.INT64}
_TYPES.update({str(dtype): ir_type for dtype, ir_type in IR_TYPES.items()})


class Tensors(Protocol):
    """Where weights come from."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        """The tensor, marked as used. The source reports one that is missing or has another shape."""


class Ops:
    """`ops.Add(x, 1)` emits a node. Python ints, and lists of them, become int64 constants."""

    # Those with several outputs. Every other op gives one value.
    GatedDeltaNet: Callable[..., tuple[Value, ...]]
    GroupQueryAttention: Callable[..., tuple[Value, ...]]
    PagedAttention: Callable[..., tuple[Value, ...]]
    SkipSimplifiedLayerNormalization: Callable[..., tuple[Value, ...]]
    Split: Callable[..., tuple[Value, ...]]
    TopK: Callable[..., tuple[Value, ...]]
    VarlenCausalConvWithState: Callable[..., tuple[Value, ...]]

    def __init__(self, emit: Callable[..., Any]) -> None:
        self._emit = emit

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return partial(self._emit, op_type)


class Graph:
    """`g["mlp"]` is the same graph, with weights looked up, and nodes named, under that prefix.

    `dtype` is the type of weights and activations. With `cuda` off, each CUDA-only op is spelled in CPU ops.
    `weight_format` is int4, int8, fp8 or `linear.STORED` for quantized matrices.
    """

    def __init__(self, tensors: Tensors, dtype: DType, cuda: bool, weight_format: str | None = None) -> None:
        self.weight_format = weight_format
        self.dtype = dtype
        self.cuda = cuda
        self._tensors = tensors
        self._scope = ""
        self._root = self._tape = TapeBuilder()
        self._inputs: list[Value] = []
        self._outputs: list[Value] = []
        self._shared: dict[Hashable, Any] = {}
        self._counter = itertools.count()

    def __getitem__(self, name: str | int) -> Graph:
        scoped = copy.copy(self)
        scoped._scope = f"{self._scope}{name}."
        return scoped

    def __contains__(self, name: str) -> bool:
        return self._scope + name in self._tensors

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, evaluated once per graph: for what every layer shares."""
        if key not in self._shared:
            self._shared[key] = make()
        result: T = self._shared[key]
        return result

    # Weights and constants

    def weight(self, name: str, *shape: int, dtype: DType | None = None) -> Weight:
        """A checkpoint tensor of this shape, cast to the graph's type and checked as it is read."""
        return cast(self._tensors.take(self._scope + name, shape), dtype or self.dtype)

    def store(self, name: str, weight: Weight) -> Value:
        return self._root.initializer(StreamedTensor(weight, self._scope + name))

    def parameter(self, name: str, *shape: int) -> Value:
        """A checkpoint tensor that is stored as it is."""
        return self.store(name, self.weight(name, *shape))

    def constant(self, value: float | Sequence[float], dtype: str = "int64") -> Value:
        array = np.array(value, _TYPES[dtype].numpy())
        return self.once(
            (dtype, array.shape, array.tobytes()),
            lambda: self._root.initializer(ir.Tensor(array, name=f"constant_{next(self._counter)}")),
        )

    # Nodes

    @property
    def op(self) -> Ops:
        """Ops of the default domain."""
        return Ops(partial(self.emit, ""))

    @property
    def contrib(self) -> Ops:
        """ONNX Runtime's own ops."""
        return Ops(self._emit_contrib)

    def _emit_contrib(self, op_type: str, *inputs: Any, outputs: int | Sequence[bool] = 1, **attributes: Any) -> Any:
        if not self.cuda and op_type in portable.DEFINITIONS:
            return portable.DEFINITIONS[op_type](self, *inputs, **attributes)
        return self.emit(CONTRIB, op_type, *inputs, outputs=outputs, **attributes)

    def emit(
        self, domain: str, op_type: str, *inputs: Any, outputs: int | Sequence[bool] = 1, **attributes: Any
    ) -> Any:
        """Add one node. `outputs` is their number, or says of each whether it is wanted. Returns the wanted ones."""
        name = f"{self._scope}{op_type}_{next(self._counter)}"
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        results = [Value(name=f"{name}.{i}" if want else "") for i, want in enumerate(wanted)]
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        self._tape.call_op(op_type, values, attributes, domain=domain, outputs=results, name=name)
        results = [result for result in results if result.name]
        return results[0] if len(results) == 1 else tuple(results)

    def cast(self, x: Value, dtype: str) -> Value:
        return self.op.Cast(x, to=_TYPES[dtype])

    @staticmethod
    def declare(x: Value, dtype: str, shape: Sequence[int | str | None]) -> Value:
        """`x`, with a shape that the runtime could not infer. None is a size that only a run tells."""
        x.dtype, x.shape = _TYPES[dtype], ir.Shape(shape)
        return x

    def scale(self, x: Value, factor: float) -> Value:
        """`x * factor`, with the factor unrounded."""
        if factor == 1:
            return x
        if float(np.array(factor, self.dtype.numpy)) == factor:
            return self.op.Mul(x, self.constant(factor, self.dtype))
        return self.cast(self.op.Mul(self.cast(x, DType.F32), self.constant(factor, DType.F32)), self.dtype)

    def fold(self, count: Value, start: Value, step: Callable[[Graph, Value, Value], Value]) -> Value:
        """A Loop: `state = start`, then `state = step(body, i, state)` for each `i` below `count`.

        The state is f32, unless `step` gives it another type.
        """
        body = self[f"loop_{next(self._counter)}"]
        body._tape = TapeBuilder()
        index = ir.val(f"{body._scope}index", ir.DataType.INT64, [])
        going = ir.val(f"{body._scope}going", ir.DataType.BOOL, [])
        state = ir.val(f"{body._scope}state", ir.DataType.FLOAT)
        outputs = [body.op.Identity(going), step(body, index, state)]
        graph = ir.Graph([index, going, state], outputs, nodes=body._tape.nodes, name=body._scope)
        return self.op.Loop(count, None, start, body=graph)

    # The graph's interface

    def input(self, name: str, dtype: str, shape: Shape) -> Value:
        self._inputs.append(ir.val(name, _TYPES[dtype], shape))
        return self._inputs[-1]

    def output(self, name: str, value: Value, dtype: str, shape: Shape) -> None:
        value.name = name
        self._outputs.append(self.declare(value, dtype, shape))

    def finish(self) -> ir.Model:
        graph = ir.Graph(
            self._inputs,
            self._outputs,
            nodes=self._root.nodes,
            initializers=self._root.initializers,
            opset_imports=dict(OPSETS),
            name="decoder",
        )
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="mobius")
