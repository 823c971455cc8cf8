"""Writes a graph, streaming its weights on a few threads."""

from __future__ import annotations

import os
from pathlib import Path

import onnx_ir as ir
from tqdm import tqdm

from mobius.exporter.genai_config import MODEL

DATA = f"{MODEL}.data"
MAX_THREADS = 4  # each holds one strip of a weight, so this bounds the memory
INLINE_BYTES = 1024  # tensors up to this size are stored in the graph itself


def weight_sizes(model: ir.Model) -> dict[str, int]:
    """The bytes of each initializer."""
    return {name: x.const_value.nbytes for name, x in model.graph.initializers.items() if x.const_value is not None}


def write_model(model: ir.Model, folder: Path, progress: bool = False) -> None:
    """The progress bar shows only on a terminal."""
    total = sum(weight_sizes(model).values())
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.LazyTensor) and tensor.nbytes <= INLINE_BYTES:
            # Read here, because the serializer would bury a fault in the values under errors of its own.
            value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    with tqdm(total=total, unit="B", unit_scale=True, desc="Writing", leave=False, disable=not progress or None) as bar:

        def advance(tensor: ir.TensorProtocol, _: object) -> None:
            bar.update(tensor.nbytes)

        ir.save(
            model,
            folder / MODEL,
            external_data=DATA,
            size_threshold_bytes=INLINE_BYTES,
            alignment=65536,
            max_workers=min(os.cpu_count() or 1, MAX_THREADS),
            max_in_flight_bytes=total,
            callback=advance,
        )
