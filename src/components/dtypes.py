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
        import ml_dtypes  # takes 0.4 s, which a refusal must not pay

        types: dict[str, type[Any]] = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
        return np.dtype((types | {"fp8": ml_dtypes.float8_e4m3fn}).get(self, self.value))


def bits(values: Array) -> Array:
    """The same memory as unsigned integers, which numpy moves and compares several times faster than 16-bit floats."""
    return values.view(f"u{values.itemsize}")


def convert(values: Array, dtype: np.dtype[Any]) -> Array:
    """`values.astype(dtype)`, bit for bit. A value that overflows becomes infinite."""
    if values.dtype == dtype:
        return values
    if values.itemsize == 2 and np.float16 in (values.dtype, dtype):  # numpy's own f16 casts are three times slower
        return _cast_table(values.dtype, dtype).take(bits(values), mode="wrap").view(dtype)
    with np.errstate(all="ignore"):
        return values.astype(dtype)


@cache
def _cast_table(source: np.dtype[Any], target: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        return bits(np.arange(1 << 16, dtype=np.uint16).view(source).astype(np.float32).astype(target))


def all_finite(values: Array) -> bool:
    """`np.isfinite(values).all()` at memory speed: infinities and NaNs are the largest bit patterns of each sign."""
    infinity, negative_infinity = bits(np.array([np.inf, -np.inf], values.dtype))
    return bool(values.view(f"i{values.itemsize}").max() < infinity and bits(values).max() < negative_infinity)
