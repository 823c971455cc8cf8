"""Writes a graph, streaming its weights on a few threads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from mobius.components.dtypes import bits
from mobius.components.initializer import StreamedTensor
from mobius.components.tensors import THREADS
from mobius.exporter.genai_config import MODEL

DATA = f"{MODEL}.data"
INLINE_BYTES = 1024  # tensors up to this size are stored in the graph itself
_QUEUED = 64  # jobs; the largest models have a million


class _Gap(StreamedTensor):
    """Keeps a weight's place in the data file, which `ir.save` lays out."""

    offset: int

    def tofile(self, file: IO[bytes]) -> None:
        self.offset = file.tell()


_Region = tuple[_Gap, slice, slice]


def weight_sizes(model: ir.Model) -> dict[str, int]:
    """The bytes of each initializer."""
    return {name: x.const_value.nbytes for name, x in model.graph.initializers.items() if x.const_value is not None}


def write_model(model: ir.Model, folder: Path, progress: bool = False, name: str = MODEL) -> None:
    """The progress bar shows only on a terminal."""
    gaps = []
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.LazyTensor) and tensor.nbytes <= INLINE_BYTES:
            # Read here, because the serializer would bury a fault in the values under errors of its own.
            value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
        elif isinstance(tensor, StreamedTensor):
            value.const_value = gap = _Gap(tensor.weight, str(tensor.name))
            gaps.append(gap)
    ir.save(model, folder / name, external_data=f"{name}.data", size_threshold_bytes=INLINE_BYTES, alignment=65536)
    total = sum(gap.nbytes for gap in gaps)
    with (
        (folder / f"{name}.data").open("r+b") as file,
        threadpool_limits(1),  # an adapter's products run on the writer's own threads
        tqdm(total=total, unit="B", unit_scale=True, desc="Writing", leave=False, disable=not progress or None) as bar,
    ):
        for size in _fill(file, gaps):
            bar.update(size)


def _fill(file: IO[bytes], gaps: Sequence[_Gap]) -> Iterator[int]:
    """Yields the bytes of each job. The threads share a large weight, and take turns at the file."""
    np.empty(30 << 20, np.uint8)  # having freed a block, glibc reuses smaller ones instead of mapping each afresh
    lock, queue = threading.Lock(), deque[Future[int]]()
    pool = ThreadPoolExecutor(THREADS)

    def write(job: list[_Region]) -> int:
        return sum(_write_region(file, lock, *region) for region in job)

    try:
        for job in _jobs(gaps):
            queue.append(pool.submit(write, job))
            if len(queue) > _QUEUED:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)
    finally:
        pool.shutdown(cancel_futures=True)


def _jobs(gaps: Sequence[_Gap]) -> Iterator[list[_Region]]:
    """A matrix's codes and scales go together, since one pass over its rows gives both."""
    groups = groupby(gaps, lambda gap: id(gap) if gap.weight.transposed else (gap.weight.name, gap.weight.rows))
    for _, (first, *others) in groups:
        for gap in (first, *others):
            gap.weight.read(slice(0, 1), slice(0, 1))  # a source that loads on first use does so on one thread
        for rows, columns in first.weight.regions():
            yield [(first, rows, columns), *((gap, rows, slice(0, gap.weight.columns)) for gap in others)]


def _write_region(file: IO[bytes], lock: threading.Lock, gap: _Gap, rows: slice, columns: slice) -> int:
    values, width = np.ascontiguousarray(bits(gap.weight.read(rows, columns))), gap.weight.columns
    # A short tensor would load and run, padded with zeros.
    if (values.shape, values.itemsize) != ((rows.stop - rows.start, columns.stop - columns.start), gap.dtype.itemsize):
        raise RuntimeError(f"{gap.name} gave {values.shape} of {values.dtype} for rows {rows} and columns {columns}")
    with lock:
        for row, run in enumerate([values] if values.shape[1] == width else values, rows.start):
            file.seek(gap.offset + (row * width + columns.start) * values.itemsize)
            file.write(run.data)
    return values.nbytes
