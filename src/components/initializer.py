"""A lazy weight as an ONNX initializer."""

import onnx_ir as ir

from mobius.components.dtypes import DType
from mobius.components.tensors import Weight

IR_TYPES = {DType.BF16: ir.DataType.BFLOAT16, DType.F16: ir.DataType.FLOAT16, DType.F32: ir.DataType.FLOAT}
IR_TYPES |= {DType.F8: ir.DataType.FLOAT8E4M3FN, DType.I8: ir.DataType.INT8, DType.U8: ir.DataType.UINT8}


class StreamedTensor(ir.LazyTensor):
    """The writer streams `weight`. Anything else that asks for the values gets them all at once."""

    def __init__(self, weight: Weight, name: str) -> None:
        super().__init__(self._whole, IR_TYPES[weight.dtype], ir.Shape(weight.view or weight.shape), name=name)
        self.weight = weight

    def _whole(self) -> ir.TensorProtocol:
        return ir.Tensor(self.weight.whole().reshape(self.shape.numpy()))
