"""Lazy weights. Each transform returns a recipe for reading a tile, so no weight is ever in memory whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mobius.components.dtypes import Array, DType, all_finite, bits, convert
from mobius.components.errors import MobiusError, Problem

STRIP_BYTES = 20 << 20  # written at once
TILE_BYTES = 1 << 20  # read at once, so that the checks and the transpose work in the CPU's cache


@dataclass(frozen=True)
class Weight:
    """A tensor seen as a matrix: the last dimension is the columns, and all the others are the rows."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[slice, slice], Array]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    def strips(self) -> Iterator[Array]:
        """All the values in order, a few whole rows at a time."""
        for rows in spans(slice(0, self.rows), STRIP_BYTES // (self.columns * self.dtype.itemsize)):
            yield self.read(rows, slice(0, self.columns))


def spans(whole: slice, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step))


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def _shift(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _empty(rows: slice, columns: slice, dtype: DType) -> Array:
    return np.empty((_length(rows), _length(columns)), dtype.numpy)


def _tiles(weight: Weight, rows: slice, columns: slice) -> Iterator[tuple[slice, Array]]:
    """A region in pieces of whole rows, each with its place in the region."""
    step = TILE_BYTES // (_length(columns) * weight.dtype.itemsize)
    for piece in spans(rows, min(max(step, 128), 512)):
        yield _shift(piece, -rows.start), weight.read(piece, columns)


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
        joined = transpose(concatenate([transpose(part) for part in parts]))
        return replace(joined, shape=(joined.columns,))
    starts = np.cumsum([0, *(part.rows for part in parts)]).tolist()

    def read(rows: slice, columns: slice) -> Array:
        overlaps = (
            (part, slice(max(rows.start - start, 0), min(rows.stop - start, part.rows)))
            for part, start in zip(parts, starts, strict=False)
        )
        pieces = [part.read(overlap, columns) for part, overlap in overlaps if _length(overlap) > 0]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Weight(first.name, (starts[-1], first.columns), first.dtype, read)


def transpose(weight: Weight) -> Weight:
    def read(rows: slice, columns: slice) -> Array:
        result = _empty(rows, columns, weight.dtype)
        for place, tile in _tiles(weight, columns, rows):
            # Rows a power of two apart compete for the same cache lines, so give them an odd number of lines first.
            padded = np.empty((len(tile), (tile.shape[1] + 63) // 64 * 64 + 32), bits(tile).dtype)[:, : tile.shape[1]]
            padded[:] = bits(tile)
            bits(result)[:, place] = padded.T
        return result

    return Weight(weight.name, (weight.columns, weight.rows), weight.dtype, read)


def equal(first: Weight, second: Weight) -> bool:
    """Whether two weights of one shape hold the same values. Stops at the first difference."""
    everything = slice(0, first.rows), slice(0, first.columns)
    return all(
        np.array_equal(bits(a), bits(b)) if a.dtype == b.dtype else np.array_equal(a.astype("f4"), b.astype("f4"))
        for (_, a), (_, b) in zip(_tiles(first, *everything), _tiles(second, *everything), strict=True)
    )


def computed(name: str, shape: tuple[int, int], compute: Callable[[slice], Array], dtype: DType) -> Weight:
    """A matrix whose rows come from a function that works in f32."""
    exact = cast(Weight(name, shape, DType.F32, lambda rows, columns: compute(rows)[:, columns]), dtype)

    def read(rows: slice, columns: slice) -> Array:
        result = _empty(rows, columns, dtype)
        for place, tile in _tiles(exact, rows, columns):
            result[place] = tile
        return result

    return replace(exact, read=read)
