"""Lazy weights. Each transform returns a recipe for reading a tile, so memory does not grow with a weight."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mobius.components.dtypes import Array, DType, all_finite, bits, convert
from mobius.components.errors import MobiusError, Problem

if TYPE_CHECKING:
    from mobius.components.quantize import Quantized

TILE_BYTES = 1 << 20  # read at once, so that checks, casts and copies work in the CPU's cache
BLOCK_BYTES = 24 << 20  # written at once. Where the source lies the other way, each block takes a pass over all of it.
_TALL = 1 << 15  # rows of such a source, past which those passes take longer than short scattered writes do

Region = tuple[slice, slice]  # rows and columns


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor seen as a matrix: the last dimension is the columns, and all the others are the rows."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[slice, slice], Array]
    by_column: bool = False  # the source is stored so, and a few whole rows cost as much to read as all
    view: tuple[int, ...] | None = None  # the shape that the graph sees, if another
    stored: Quantized | None = None  # what `read` widens, for a quantized checkpoint's weight

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def region(self) -> Region:
        return slice(0, self.rows), slice(0, self.columns)

    def whole(self) -> Array:
        """All the values at once: for a small weight only."""
        return self.read(*self.region).reshape(self.shape)

    def strips(self) -> Iterator[Array]:
        """All the values in order, a few whole rows at a time."""
        return (self.read(*region) for region in self._divide(*self.region, TILE_BYTES, by_column=False))

    def blocks(self) -> Iterator[Region]:
        """Cover the weight, in the shape that is fastest to read and write."""
        size = BLOCK_BYTES if self.by_column else 2 * TILE_BYTES
        return self._divide(*self.region, size, self.by_column and self.columns > _TALL)

    def tiles(self, rows: slice, columns: slice) -> Iterator[Region]:
        """Cover a region, in the shape that is fastest to read."""
        return self._divide(rows, columns, TILE_BYTES, self.by_column)

    def _divide(self, rows: slice, columns: slice, size: int, by_column: bool) -> Iterator[Region]:
        count = size // self.dtype.itemsize
        if by_column:  # whole cache lines of each row
            return ((rows, span) for span in spans(columns, (count // length(rows) // 64 or 1) * 64))
        return ((span, columns) for span in spans(rows, count // length(columns)))


def spans(whole: slice, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step))


def length(span: slice) -> int:
    return int(span.stop - span.start)


def shift(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def cast(weight: Weight, dtype: DType) -> Weight:
    """The weight in `dtype`. Reading a NaN, an infinity or a value that overflows raises `MobiusError`."""

    def read(rows: slice, columns: slice) -> Array:
        stored = weight.read(rows, columns)
        values = convert(stored, dtype.numpy)
        if all_finite(values):
            return values
        if not all_finite(stored):
            cause = f"Tensor {weight.name} holds NaN or infinite values."
            raise MobiusError(Problem(cause, "Download it again, or export a checkpoint from before they appeared."))
        cause = f"Tensor {weight.name} holds {np.abs(stored.astype(np.float32)).max():g}, which overflows {dtype}."
        raise MobiusError(Problem(cause, "Use a wider type: --dtype bf16 on CUDA, or --dtype f32 on CPU."))

    return replace(weight, dtype=dtype, read=read)


def concatenate(parts: Sequence[Weight]) -> Weight:
    """The rows of each matrix in turn, or the elements of each vector."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len(first.shape) == 1:
        joined = transpose(concatenate(list(map(transpose, parts))))
        return replace(joined, shape=(joined.columns,))
    return _joined(parts.__getitem__, np.cumsum([0, *(weight.rows for weight in parts)]).tolist())


def stack(count: int, matrix: Callable[[int], Weight]) -> Weight:
    """`matrix(0)`, `matrix(1)` and so on, which have one shape. Each is asked for when it is read."""
    first = matrix(0)
    joined = _joined(matrix, range(0, (count + 1) * first.rows, first.rows))
    return replace(joined, shape=(count, *first.shape), by_column=False)


def _joined(part: Callable[[int], Weight], starts: Sequence[int]) -> Weight:
    def read(rows: slice, columns: slice) -> Array:
        pieces = [
            part(i).read(slice(max(rows.start - starts[i], 0), min(rows.stop, starts[i + 1]) - starts[i]), columns)
            for i in range(bisect_right(starts, rows.start) - 1, bisect_left(starts, rows.stop))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    first = part(0)
    return Weight(first.name, (starts[-1], first.columns), first.dtype, read, by_column=first.by_column)


def transpose(weight: Weight) -> Weight:
    def read(rows: slice, columns: slice) -> Array:
        tile = bits(weight.read(columns, rows))
        # Rows a power of two apart compete for the same cache lines, so give them an odd number of lines first.
        padded = np.empty((len(tile), (tile.shape[1] + 63) // 64 * 64 + 32), tile.dtype)[:, : tile.shape[1]]
        padded[:] = tile
        return padded.T.view(weight.dtype.numpy)

    return Weight(weight.name, (weight.columns, weight.rows), weight.dtype, read, by_column=not weight.by_column)


def take_rows(weight: Weight, start: int, count: int) -> Weight:
    def read(rows: slice, columns: slice) -> Array:
        return weight.read(shift(rows, start), columns)

    return Weight(weight.name, (count, weight.columns), weight.dtype, read)


def interleave(even: Weight, odd: Weight) -> Weight:
    """One row of each in turn."""

    def read(rows: slice, columns: slice) -> Array:
        pairs = slice(rows.start // 2, (rows.stop + 1) // 2)
        both = np.stack([bits(even.read(pairs, columns)), bits(odd.read(pairs, columns))], axis=1)
        return both.reshape(-1, length(columns))[shift(rows, -2 * pairs.start)].view(even.dtype.numpy)

    return Weight(even.name, (2 * even.rows, even.columns), even.dtype, read)


def equal(first: Weight, second: Weight) -> bool:
    """Whether two weights of one shape hold the same values. Stops at the first difference."""
    tiles = ((first.read(*tile), second.read(*tile)) for tile in first.tiles(*first.region))
    return all(
        np.array_equal(bits(a), bits(b)) if a.dtype == b.dtype else np.array_equal(a.astype("f4"), b.astype("f4"))
        for a, b in tiles
    )


def computed(name: str, shape: tuple[int, int], compute: Callable[[slice], Array], dtype: DType) -> Weight:
    """A matrix whose rows come from a function that works in f32."""
    return cast(Weight(name, shape, DType.F32, lambda rows, columns: compute(rows)[:, columns]), dtype)
