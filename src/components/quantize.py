"""Weights as small codes with one scale for each block of a row, computed lazily like any other transform."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mobius.components.dtypes import Array, DType, bits, convert
from mobius.components.tensors import Weight, spans

INT_BLOCK = 32  # the only size that the fast CUDA kernels take
FP8_BLOCK = 128
_FP8_MAX = 448.0
_WORK = 1 << 19  # values at a time: within the CPU's cache, yet the threads seldom wait for each other


@dataclass(frozen=True)
class Format:
    kind: str  # int4, int8 or fp8
    block: int  # neighbours in a row that share a scale
    asymmetric: bool = False  # zero points are stored; otherwise they are 2 ** (bits - 1)

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8


@dataclass(frozen=True)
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
    return _to_fp8(weight) if kind == "fp8" else _to_integers(weight, Format(kind, INT_BLOCK))


def _to_integers(weight: Weight, form: Format) -> Quantized:
    half = 1 << (form.bits - 1)

    def scales(values: Array) -> Array:
        """Signed, so that a block's largest value lands on the code that has no mirror image."""
        return convert(_extremes(values, form.block) / -half, weight.dtype.numpy)

    def codes(values: Array) -> Array:
        steps = _divided(values, scales(values))
        steps += half + 0.5
        rounded: Array = np.clip(steps, 0, 2 * half - 1, out=steps).astype(np.uint8)
        return pack_nibbles(rounded) if form.bits == 4 else rounded

    return Quantized(
        form,
        _by_rows(weight, weight.columns * form.bits // 8, DType.U8, codes),
        _by_rows(weight, weight.columns // form.block, weight.dtype, scales),
    )


def _to_fp8(weight: Weight) -> Quantized:
    form = Format("fp8", math.gcd(weight.columns, FP8_BLOCK))

    def scales(values: Array) -> Array:
        magnitudes: Array = np.abs(_extremes(values, form.block)) / _FP8_MAX
        return magnitudes

    def codes(values: Array) -> Array:
        return _divided(values, scales(values)).astype(DType.F8.numpy)

    return Quantized(
        form,
        _by_rows(weight, weight.columns, DType.F8, codes),
        _by_rows(weight, weight.columns // form.block, DType.F32, scales),
    )


def _extremes(values: Array, block: int) -> Array:
    """Each block's value of the largest magnitude, in f32. With the sign bit last, that is the largest integer."""
    across, sign = np.ascontiguousarray(bits(values).reshape(-1, block).T), 8 * values.itemsize - 1
    largest = (across << 1 | across >> sign).max(0)
    extremes: Array = (largest >> 1 | largest << sign).view(values.dtype).astype(np.float32)
    return extremes


def _divided(values: Array, scales: Array) -> Array:
    blocks: Array = convert(values, DType.F32.numpy).reshape(len(scales), -1)
    blocks = blocks / np.where(scales == 0, 1, scales.astype(np.float32))[:, None]
    return blocks


def pack_nibbles(codes: Array) -> Array:
    """Two 4-bit codes to a byte, along an even last dimension."""
    pairs = codes.view("<u2")
    packed: Array = (pairs | pairs >> 4).astype(np.uint8)
    return packed


def _by_rows(weight: Weight, width: int, dtype: DType, function: Callable[[Array], Array]) -> Weight:
    """`function` of whole rows of the weight, which gives `width` values for each."""

    def read(rows: slice, columns: slice) -> Array:
        pieces = (weight.read(piece, slice(0, weight.columns)) for piece in spans(rows, _WORK // weight.columns))
        return np.concatenate([function(piece).reshape(-1, width) for piece in pieces])[:, columns]

    return Weight(weight.name, (weight.rows, width), dtype, read)
