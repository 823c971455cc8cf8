"""A quantized checkpoint's matrix, whatever its packing: widened exactly, or repacked with the same codes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mobius.components.dtypes import Array, DType, bits, convert
from mobius.components.errors import MobiusError, Problem
from mobius.components.quantize import FP8_BLOCK, FP8_MAX, INT_BLOCK, Format, Quantized, pack_nibbles
from mobius.components.tensors import Weight, cast

_AGAIN = "Download the checkpoint again, or quantize the model again."
_WIDEN = "Pass --quantize none, which widens the weights."
_F16_MAX = 65504


@dataclass(frozen=True, slots=True)
class Packed:
    """`(codes - zeros) * scales`, all seen as `[out, in]`. A scale and a zero point serve `height` by `width` codes."""

    kind: str  # int4, int8 or fp8
    height: int
    width: int
    symmetric: bool  # integer zero points, stored or not, are all 2 ** (bits - 1)
    shuffled: bool  # a group's columns are not neighbours
    codes: Weight  # one to a byte
    scales: Weight
    zeros: Weight | None
    groups: Weight | None  # the group of each column
    words: Weight | None  # the codes in 32-bit words along each row, if the checkpoint has that
    check: Callable[[slice], None]  # anything else that must hold for some rows

    @property
    def _middle(self) -> int:
        return {"int4": 8, "int8": 128, "fp8": 0}[self.kind]

    def weight(self) -> Weight:
        by_column = self.codes.by_column and not self.shuffled  # a few shuffled columns need nearly all the scales
        return replace(self.codes, dtype=DType.F32, read=self._widen, stored=self._repack(), by_column=by_column)

    def _widen(self, rows: slice, columns: slice) -> Array:
        scales, zeros = self._steps(rows, self._groups(columns))
        codes = np.ascontiguousarray(self._codes(rows, columns))
        values = convert(codes, DType.F32.numpy) if self.kind == "fp8" else np.subtract(codes, zeros, dtype=np.float32)
        with np.errstate(over="ignore"):  # the graph's cast reports it
            return np.multiply(values, scales, out=values)

    def _repack(self) -> Quantized | None:
        """A group that is larger than the kernels' block becomes several blocks with the same scale."""
        (count, inputs), fp8 = self.codes.shape, self.kind == "fp8"
        if fp8:
            form, fits = Format("fp8", FP8_BLOCK), self.width % FP8_BLOCK == 0 or self.width >= inputs
        else:
            block = math.gcd(self.width, inputs, INT_BLOCK if self.symmetric else 128)
            form, fits = Format(self.kind, block, asymmetric=not self.symmetric), block >= 16
        if self.shuffled or not fits:
            return None
        groups = _block_groups(inputs, form.block, self.width)

        def scales(rows: slice, columns: slice) -> Array:
            if self.groups and not np.array_equal(self._groups(slice(0, inputs)), np.arange(inputs) // self.width):
                raise _fault(self.groups, "reorders the groups, though the config has no act-order", _WIDEN)
            values = self._steps(rows, groups[columns])[0]
            if np.abs(values).max() > _F16_MAX / (FP8_MAX if fp8 else 1 << form.bits):
                raise _fault(self.scales, "holds a scale so large that weights could overflow", f"{_AGAIN} {_WIDEN}")
            return values

        def zeros(rows: slice, columns: slice) -> Array:
            return np.asarray(self._steps(rows, groups[columns])[1])

        def part(source: Weight, width: int, dtype: DType, read: Callable[[slice, slice], Array]) -> Weight:
            return Weight(source.name, (count, width), dtype, read)

        narrow = _in_nibbles if form.bits == 4 else lambda weight: weight
        codes = narrow(replace(self.codes, dtype=DType.F8 if fp8 else DType.U8, read=self._codes))
        codes = unpack(self.words, 8, codes.columns) if self.words else codes
        return Quantized(
            form,
            codes,
            part(self.scales, len(groups), DType.F32, scales),
            narrow(part(self.zeros, len(groups), DType.U8, zeros)) if self.zeros and form.asymmetric else None,
        )

    def _codes(self, rows: slice, columns: slice) -> Array:
        codes = self.codes.read(rows, columns)
        if self.kind == "fp8" and (bits(codes) | 0x80).max() == 0xFF:
            raise _fault(self.codes, "holds NaN values")
        return codes

    def _groups(self, columns: slice) -> Array:
        if self.groups is None:
            return np.arange(columns.start, columns.stop) // self.width
        groups: Array = self.groups.read(slice(0, 1), columns)[0]
        if groups.min() < 0 or groups.max() >= self.scales.columns:
            raise _fault(self.groups, "names a group that has no scale")
        return groups

    def _steps(self, rows: slice, groups: Array) -> tuple[Array, Array | int]:
        """The scales and the zero points of some rows, with a column for each of `groups`."""
        self.check(rows)
        bands, first = np.arange(rows.start, rows.stop) // self.height, int(groups.min())
        region = slice(int(bands[0]), int(bands[-1]) + 1), slice(first, int(groups.max()) + 1)

        def spread(grid: Array) -> Array:
            tall: Array = grid[bands - bands[0]]
            if (np.diff(groups) >= 0).all():  # four times as fast
                return tall.repeat(np.bincount(groups - first), axis=1)
            return tall.take(groups - first, axis=1, mode="wrap")

        scales = spread(cast(self.scales, DType.F32).read(*region))
        if self.zeros and not self.symmetric:
            return scales, spread(self.zeros.read(*region))
        if self.zeros and (self.zeros.read(*region) != self._middle).any():
            fix = "Correct sym, zero_point or checkpoint_format in the quantization settings."
            raise _fault(self.zeros, "holds zero points that are not symmetric, though the config says so", fix)
        return scales, self._middle


@cache  # thousands of experts have one shape
def _block_groups(inputs: int, block: int, width: int) -> Array:
    return np.arange(0, inputs, block) // width


def unpack(words: Weight, size: int, count: int, dealt: bool = False, add: int = 0) -> Weight:
    """The first `count` fields of `size` bits in each row of 32-bit words, after `add` is added to each word.

    A word's fields come with the lowest first, unless they are `dealt`: the even ones low, and the odd ones high.
    """
    each = 32 // size

    def read(rows: slice, columns: slice) -> Array:
        start = columns.start // each
        found = words.read(rows, slice(start, -(-columns.stop // each)))
        found = bits(found) + np.uint32(add) if add else bits(found)
        for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)) if dealt else ():
            change = (found >> distance ^ found) & mask  # swaps the bits of the mask with those above them
            found = found ^ change * (1 << distance | 1)
        fields = np.ascontiguousarray(found).view(np.uint8)
        if size == 4:
            pairs = fields.astype("<u2")
            fields = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        return fields[:, columns.start - start * each : columns.stop - start * each]

    return Weight(words.name, (words.rows, count), DType.U8, read, words.by_column)


def _in_nibbles(codes: Weight) -> Weight:
    """A row of odd length is padded."""

    def read(rows: slice, columns: slice) -> Array:
        found = codes.read(rows, slice(2 * columns.start, min(2 * columns.stop, codes.columns)))
        return pack_nibbles(np.pad(found, ((0, 0), (0, found.shape[1] % 2))))

    return replace(codes, shape=(codes.rows, -(-codes.columns // 2)), read=read)


def _fault(tensor: Weight, what: str, fix: str = _AGAIN) -> MobiusError:
    return MobiusError(Problem(f"Tensor {tensor.name} {what}.", fix))
