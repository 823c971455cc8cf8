"""Rotary position embedding: the frequencies, their scalings, and the cos and sin tables.

The arithmetic is in f32 and in the reference's order: at a late position, the last bit of a frequency moves the angle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mobius.components.dtypes import Array
from mobius.components.tensors import computed

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value


@dataclass(frozen=True)
class Rope:
    """Unscaled RoPE over the first `size` channels of each head. Subclasses stretch the wavelengths."""

    size: int
    theta: float
    magnitude: float = 1.0  # multiplies both tables
    interleaved: bool = False  # pairs are neighbours, not one from each half

    def frequencies(self, positions: int) -> Array:
        """Radians per token for each pair of channels, in a table of `positions` rows."""
        return 1 / self._periods()

    def _periods(self) -> Array:
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / self.size
        periods: Array = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        return periods


@dataclass(frozen=True, kw_only=True)
class LinearRope(Rope):
    factor: float

    def frequencies(self, positions: int) -> Array:
        return super().frequencies(positions) / self.factor


@dataclass(frozen=True, kw_only=True)
class YarnRope(Rope):
    """Pairs that turn over `beta_fast` times in the original length are kept; under `beta_slow`, slowed by `factor`."""

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool

    def frequencies(self, positions: int) -> Array:
        low, high = (
            self.size * math.log(self.original_length / (turns * 2 * math.pi)) / (2 * math.log(self.theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.size - 1)
        kept = 1 - np.clip((np.arange(self.size // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
        blend: Array = 1 / (self.factor * self._periods()) * (1 - kept) + 1 / self._periods() * kept
        return blend


@dataclass(frozen=True, kw_only=True)
class BandedRope(Rope):
    """Pairs that turn over `high` times in the original length are kept; under `low`, slowed by `factor`."""

    factor: float
    original_length: int
    low: float
    high: float

    def frequencies(self, positions: int) -> Array:
        plain = super().frequencies(positions)
        kept = np.clip((self.original_length / (2 * math.pi / plain) - self.low) / (self.high - self.low), 0, 1)
        blend: Array = (1 - kept) * plain / self.factor + kept * plain
        return blend


@dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """One factor for each pair: `short` within the original length, and `long` for a table that goes past it."""

    original_length: int
    short: tuple[float, ...]
    long: tuple[float, ...]

    def frequencies(self, positions: int) -> Array:
        factors = self.long if positions > self.original_length else self.short
        return 1 / (np.array(factors, np.float32) * self._periods())


def rope_tables(g: Graph, rope: Rope, positions: int) -> tuple[Value, Value]:
    """The cos and sin tables, `[positions, size / 2]`."""
    frequencies = rope.frequencies(positions)

    def table(function: np.ufunc) -> Value:
        def rows(span: slice) -> Array:
            angles = np.arange(span.start, span.stop, dtype=np.float32)[:, None] * frequencies
            values: Array = function(angles) * np.float32(rope.magnitude)
            return values

        name = f"rope.{function.__name__}"
        return g.store(name, computed(name, (positions, len(frequencies)), rows, g.dtype))

    return table(np.cos), table(np.sin)
