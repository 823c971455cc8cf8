"""A lazy weight as an ONNX initializer that streams itself into the data file."""

from typing import IO

import numpy as np
import onnx_ir as ir

from mobius.components.dtypes import DType, bits
from mobius.components.tensors import Weight

IR_TYPES = {DType.BF16: ir.DataType.BFLOAT16, DType.F16: ir.DataType.FLOAT16, DType.F32: ir.DataType.FLOAT}
IR_TYPES |= {DType.F8: ir.DataType.FLOAT8E4M3FN, DType.I8: ir.DataType.INT8, DType.U8: ir.DataType.UINT8}


class StreamedTensor(ir.LazyTensor):
    def __init__(self, weight: Weight, name: str) -> None:
        super().__init__(self._whole, IR_TYPES[weight.dtype], ir.Shape(weight.view or weight.shape), name=name)
        self._weight = weight

    def _whole(self) -> ir.TensorProtocol:
        """Only for tensors small enough to be stored in the graph itself."""
        return ir.Tensor(self._weight.whole().reshape(self.shape.numpy()))

    def tofile(self, file: IO[bytes]) -> None:
        origin, written = file.tell(), 0
        for start, values in self._weight.runs():
            file.seek(origin + start * values.itemsize)
            written += file.write(np.ascontiguousarray(bits(values)).data)
            del values  # before the next strip is made
        # ir.save does not count, and a short tensor would load and run, padded with zeros.
        if written != self.nbytes:
            raise RuntimeError(f"{self.name} gave {written} bytes instead of {self.nbytes}")
