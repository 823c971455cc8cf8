"""Typed, bounded access to config.json."""

import json
import math
from collections.abc import Mapping
from typing import Any

from mobius.components.errors import Problem

MAX_SIZE = 1 << 22  # of any dimension; the largest real one is a vocabulary of 262,144
MAX_LAYERS = MAX_HEADS = 1024
MAX_POSITIONS = 1 << 24


class RawConfig:
    """A JSON object whose getters never raise: a bad value adds to `problems` and gives a harmless stand-in, so that
    one pass finds every problem. A null counts as absent, and a key with no default is required.
    """

    def __init__(self, values: Mapping[str, Any], path: str = "", problems: list[Problem] | None = None) -> None:
        self.values = values
        self.problems = [] if problems is None else problems
        self.read: set[str] = set()
        self.sizes_known = True  # off once an integer has a stand-in, about which any rule would say false things
        self._path = path

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def reject(self, key: str, why: str, fix: str = "Correct config.json, or download it again.") -> None:
        found = f"is {json.dumps(self.values[key])[:80]}" if key in self.values else "is missing"
        self.problems.append(Problem(f"config.json: {self._path}{key} {found}; {why}.", fix))

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if _is_number(value) and least <= value <= most and value == int(value):
            return int(value)
        self.reject(key, f"it must be a whole number from {least} to {most:,}")
        self.sizes_known = False
        return max(least, 1)

    def nullable(self, key: str, absent: int | None, *, most: int = MAX_SIZE) -> int | None:
        """An integer for which null, meaning none, differs from leaving the key out."""
        self.read.add(key)
        return None if self.values.get(key, absent) is None else self.integer(key, absent, most=most)

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = self.get(key, default)
        if _is_number(value) and value > above:
            return float(value)
        self.reject(key, f"it must be a number above {above:g}")
        return above + 1.0

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        values = self.get(key)
        if isinstance(values, list) and len(values) == count and all(_is_number(x) and x > 0 for x in values):
            return tuple(map(float, values))
        self.reject(key, f"it must be a list of {count} positive numbers")
        return ()

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.reject(key, "it must be true or false")
        return value is True

    def choice(self, key: str, supported: tuple[str, ...]) -> str:
        """One of `supported`, the first of which is the default."""
        value: str = self.get(key, supported[0])
        if value in supported:
            return value
        self.reject(key, f"mobius implements only {', '.join(supported)}", "Export a model that uses one of those.")
        return supported[0]

    def per_layer(self, key: str, supported: tuple[str, ...], default: list[str]) -> list[str]:
        values = self.get(key, default)
        if isinstance(values, list) and len(values) == len(default) and all(x in supported for x in values):
            return values
        self.reject(key, f"it must name one of {', '.join(supported)} for each of the {len(default)} layers")
        return default

    def section(self, key: str) -> "RawConfig":
        values = self.get(key, {})
        if not isinstance(values, dict):
            self.reject(key, "it must be an object")
            values = {}
        return RawConfig(values, f"{self._path}{key}.", self.problems)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value)
