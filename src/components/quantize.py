"""Weights as small codes with one scale for each block of a row, computed lazily like any other transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mobius.components.dtypes import Array, DType, bits, convert
from mobius.components.tensors import Weight, spans

INT_BLOCK = 32  # the only size that the fast CUDA kernels take
FP8_BLOCK = 128
FP8_MAX = 448.0
_WORK = 1 << 19  # values at a time: within the CPU's cache, yet the threads seldom wait for each other


@dataclass(frozen=True, slots=True)
class Format:
    kind: str  # int4, int8 or fp8
    block: int  # neighbours in a row that share a scale
    asymmetric: bool = False  # zero points are stored; otherwise they are 2 ** (bits - 1)

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8


@dataclass(frozen=True, slots=True)
class Quantized:
    """A matrix that equals `(codes - zeros) * scales`. Each part has a row for each of its rows.

    Integer codes and zero points are unsigned, and packed into bytes with the low bits first.
    """

    format: Format
    codes: Weight
    scales: Weight
    zeros: Weight | None = None


def combine(join: Callable[[Sequence[Weight]], Weight], parts: Sequence[Quantized]) -> Quantized:
    """Rearrange the rows of matrices that share a format."""
    zeros = [part.zeros for part in parts if part.zeros]
    codes, scales = join([part.codes for part in parts]), join([part.scales for part in parts])
    return Quantized(parts[0].format, codes, scales, join(zeros) if zeros else None)


def quantize(weight: Weight, kind: str) -> Quantized:
    """Round each value to its nearest code."""
    fp8 = kind == "fp8"
    form = Format(kind, math.gcd(weight.columns, FP8_BLOCK) if fp8 else INT_BLOCK)

    def part(index: int, width: int, dtype: DType) -> Weight:
        def read(rows: slice, columns: slice) -> Array:
            return _encoded(weight, form, rows.start, rows.stop)[index][:, columns]

        return Weight(weight.name, (weight.rows, width), dtype, read)

    codes = part(0, weight.columns * form.bits // 8, DType.F8 if fp8 else DType.U8)
    return Quantized(form, codes, part(1, weight.columns // form.block, DType.F32 if fp8 else weight.dtype))


@lru_cache(maxsize=16)  # the writer asks for some rows' codes, and then for their scales
def _encoded(weight: Weight, form: Format, start: int, stop: int) -> list[Array]:
    encode, columns = _to_fp8 if form.kind == "fp8" else _to_integers, slice(0, weight.columns)
    pieces = [encode(weight.read(rows, columns), form) for rows in spans(slice(start, stop), _WORK // weight.columns)]
    return [np.concatenate(parts).reshape(stop - start, -1) for parts in zip(*pieces, strict=True)]


def _to_integers(values: Array, form: Format) -> tuple[Array, Array]:
    """Scales are signed, so that a block's largest value lands on the code that has no mirror image."""
    half = 1 << (form.bits - 1)
    scales = convert(_extremes(values, form.block) / -half, values.dtype)
    steps = _divided(values, scales)
    steps += half + 0.5
    codes = np.clip(steps, 0, 2 * half - 1, out=steps).astype(np.uint8)
    return pack_nibbles(codes.ravel()) if form.bits == 4 else codes, scales


def _to_fp8(values: Array, form: Format) -> tuple[Array, Array]:
    scales = np.abs(_extremes(values, form.block)) / FP8_MAX
    return convert(_divided(values, scales), DType.F8.numpy), scales


def _extremes(values: Array, block: int) -> Array:
    """Each block's value of the largest magnitude, in f32. With the sign bit last, that is the largest integer."""
    keys, sign = bits(values).ravel(), 8 * values.itemsize - 1
    keys = keys + keys | keys >> sign
    for power in range(block.bit_length() - 1):  # numpy is slow to reduce short rows, so a window doubles instead
        keys = np.maximum(keys[: -(1 << power)], keys[1 << power :])
    largest = keys[::block].copy()
    return convert((largest >> 1 | largest << sign).view(values.dtype), DType.F32.numpy)


def _divided(values: Array, scales: Array) -> Array:
    scales = convert(scales, DType.F32.numpy)
    blocks: Array = convert(values, DType.F32.numpy).reshape(len(scales), -1)
    return np.divide(blocks, np.where(scales == 0, 1, scales)[:, None], out=None if values.itemsize == 4 else blocks)


def pack_nibbles(codes: Array) -> Array:
    """Two 4-bit codes to a byte, along an even last dimension."""
    pairs = codes.view("<u2")
    packed: Array = (pairs | pairs >> 4).astype(np.uint8)
    return packed
