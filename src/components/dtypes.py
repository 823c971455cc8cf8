"""The types of weights and activations, and exact casts between them."""

from enum import StrEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(StrEnum):
    BF16 = "bf16"
    F16 = "f16"
    F32 = "f32"
    # These hold quantized codes.
    F8 = "fp8"
    I8 = "int8"
    U8 = "uint8"
    I32 = "int32"

    @property
    def itemsize(self) -> int:
        return {"bf16": 2, "f16": 2, "f32": 4, "int32": 4}.get(self, 1)

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_type(self)


@cache
def _numpy_type(dtype: DType) -> np.dtype[Any]:
    import ml_dtypes  # a refusal from the config does without it

    types: dict[str, type[Any]] = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
    return np.dtype((types | {"fp8": ml_dtypes.float8_e4m3fn}).get(dtype, dtype.value))


def bits(values: Array) -> Array:
    """The same memory as unsigned integers, which numpy moves and compares several times faster than 16-bit floats."""
    return values.view(f"u{values.itemsize}")


def convert(values: Array, dtype: np.dtype[Any]) -> Array:
    """`values.astype(dtype)`, bit for bit, and mostly over twice as fast. A value that overflows becomes infinite."""
    if values.dtype == dtype:
        return values
    pair, (bf16, f16, f32, fp8) = (values.dtype, dtype), map(_numpy_type, (DType.BF16, DType.F16, DType.F32, DType.F8))
    if pair == (bf16, f32):
        wide = bits(values).astype(np.uint32)
        wide <<= 16
        return wide.view(dtype)
    if pair == (f32, fp8):
        # The upper half rounds as the whole does, once its last bit is set for any in the lower half.
        upper = ((bits(values) & 0xFFFF) + 0xFFFF | bits(values)) >> 16
        return _cast_table(bf16, dtype).take(upper, mode="wrap").view(dtype)
    if pair == (f32, f16) and (magnitudes := np.abs(values)).max() < 65520:
        return (_f16_bits(magnitudes) | np.signbit(values) * np.uint16(0x8000)).view(dtype)
    if pair == (bf16, f16) and (moved := _rebiased(bits(values))) is not None:
        return moved.view(dtype)
    if values.itemsize <= 2:
        return _cast_table(values.dtype, dtype).take(bits(values), mode="wrap").view(dtype)
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def _f16_bits(magnitudes: Array) -> Array:
    """Adding 2 ** 13 times a value's power of two rounds it to f16, and leaves its digits in the sum's last bits."""
    powers = bits(np.clip(magnitudes, 2.0**-14, np.inf)) & 0x7F800000
    powers += 13 << 23
    sums = bits(np.add(magnitudes, powers.view(np.float32), out=magnitudes))
    sums += np.right_shift(sums, 13, out=powers)
    return sums.astype(np.uint16) - (126 << 10 & 0xFFFF)  # the exponent's bias


def _rebiased(patterns: Array) -> Array | None:
    """The f16 bits of bf16 ones, unless many are outside f16's normal range. Within it, the digits only move up."""
    moved = np.bitwise_and(patterns, 0x7FFF, order="C")
    moved -= 113 << 7  # the least normal exponent; those below it wrap around
    others = np.flatnonzero(moved >= 30 << 7)
    if len(others) > moved.size // 16:
        return None
    moved *= 8
    moved += 1 << 10
    moved |= patterns & 0x8000
    moved.put(others, _cast_table(DType.BF16.numpy, DType.F16.numpy)[patterns.take(others)])
    return moved


@cache
def _cast_table(source: np.dtype[Any], target: np.dtype[Any]) -> Array:
    patterns = np.arange(1 << 8 * source.itemsize, dtype=f"u{source.itemsize}")
    with np.errstate(all="ignore"):
        return bits(patterns.view(source).astype(np.float32).astype(target))


def all_finite(values: Array) -> bool:
    """`np.isfinite(values).all()` at memory speed: infinities and NaNs are the largest bit patterns of each sign."""
    infinity, negative_infinity = bits(np.array([np.inf, -np.inf], values.dtype))
    return bool(values.view(f"i{values.itemsize}").max() < infinity and bits(values).max() < negative_infinity)
