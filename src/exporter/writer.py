"""Writes a graph, streaming its weights on a few threads."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, groupby
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from mobius.components.dtypes import Array, bits
from mobius.components.initializer import StreamedTensor
from mobius.components.tensors import BLOCK_BYTES, TILE_BYTES, length, shift
from mobius.exporter.genai_config import MODEL

DATA = f"{MODEL}.data"
INLINE_BYTES = 1024  # tensors up to this size are stored in the graph itself
_THREADS = 6  # at most. Each takes up to 10 MB, and more would wait for the file, which takes one write at a time.
_QUEUED = 8  # blocks


class _Gap(StreamedTensor):
    """Keeps a weight's place in the data file, which `ir.save` lays out."""

    offset: int

    def tofile(self, file: IO[bytes]) -> None:
        self.offset = file.tell()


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
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS))
        try:
            for block in _read_ahead(gaps, pool):
                bar.update(block.write(file))
        finally:
            pool.shutdown(cancel_futures=True)


class _Block:
    """A region of a weight, which is read in tiles and written at once."""

    def __init__(self, gap: _Gap, rows: slice, columns: slice, buffers: Iterator[Array] | None = None) -> None:
        self.gap, self.rows, self.columns = gap, rows, columns
        size = length(rows) * length(columns) * gap.weight.dtype.itemsize
        large = 2 * TILE_BYTES < size <= BLOCK_BYTES
        memory = next(buffers)[:size] if buffers and large else np.empty(size, np.uint8)
        self.values = bits(memory.view(gap.weight.dtype.numpy)).reshape(length(rows), -1)

    def read(self, rows: slice, columns: slice) -> None:
        tile = bits(self.gap.weight.read(rows, columns))
        place = self.values[shift(rows, -self.rows.start), shift(columns, -self.columns.start)]
        if (tile.shape, tile.dtype) != (place.shape, place.dtype):  # numpy might broadcast or cast it
            raise RuntimeError(f"{self.gap.name} gave {tile.shape} of {tile.dtype} for rows {rows}, columns {columns}")
        place[:] = tile

    def write(self, file: IO[bytes]) -> int:
        values, width = self.values, self.gap.weight.columns
        for row, run in enumerate([values] if values.shape[1] == width else values, self.rows.start):
            file.seek(self.gap.offset + (row * width + self.columns.start) * values.itemsize)
            file.write(run.data)
        return values.nbytes


def _read_ahead(gaps: Sequence[_Gap], pool: ThreadPoolExecutor) -> Iterator[_Block]:
    """Blocks with their values. While the caller writes one, the pool's threads share the tiles of the next ones."""
    np.empty(16 * TILE_BYTES, np.uint8)  # having freed this, glibc reuses smaller arrays instead of mapping each afresh
    buffers = cycle(np.empty((2, BLOCK_BYTES), np.uint8))  # large blocks take turns in these
    begun = deque[tuple[list[_Block], list[Future[None]]]]()

    def oldest() -> list[_Block]:
        blocks, tiles = begun.popleft()
        for tile in tiles:
            tile.result()
        return blocks

    for first, *others in _groups(gaps):
        for rows, columns in first.weight.blocks():
            block = _Block(first, rows, columns, buffers)
            while len(begun) > _QUEUED or any(np.may_share_memory(block.values, x[0].values) for x, _ in begun):
                yield from oldest()
            blocks = [block, *(_Block(gap, rows, gap.weight.region[1]) for gap in others)]
            begun.append((blocks, [pool.submit(_read, blocks, *tile) for tile in first.weight.tiles(rows, columns)]))
    while begun:
        yield from oldest()


def _groups(gaps: Sequence[_Gap]) -> Iterator[list[_Gap]]:
    """A matrix's codes and scales go together, since one pass over its rows gives both."""
    for _, (*group,) in groupby(gaps, lambda x: id(x) if x.weight.by_column else (x.weight.name, x.weight.rows)):
        for gap in group:
            gap.weight.read(slice(0, 1), slice(0, 1))  # a source that loads on first use does so on one thread
        yield group


def _read(blocks: Sequence[_Block], rows: slice, columns: slice) -> None:
    blocks[0].read(rows, columns)
    for block in blocks[1:]:
        block.read(rows, block.columns)
