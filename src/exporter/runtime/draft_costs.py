"""What a step with drafts costs, in plain steps."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

SEEN, KEPT = 4, 8  # steps of a kind: before their times count, since the first ones stall; and that are remembered


@dataclass(frozen=True)
class Device:
    """The numbers of drafts that a step may have, and the share that they are assumed to add to it."""

    lengths: tuple[int, ...]
    fixed: float
    per_token: float  # for one request. A batch shares part of it.
    timed: bool = False  # whether the times of recent steps may correct that
    quick: bool = False  # whether steps are so short that a batch with no guess should search only in every other one


# On a GPU the true cost runs from 1.05 to over 6, by model, card and context. Each length needs CUDA graphs of its own.
CUDA = Device((7,), 0.25, 0.02, timed=True, quick=True)
CPU = Device((1, 3, 7), 0.1, 0.14)


class Kind(NamedTuple):
    """Steps that take about as long as each other."""

    batch: int
    context: int  # the power of two of the longest request, in thousands of tokens
    sampled: bool


class Costs:
    def __init__(self, device: Device, most: int) -> None:
        """`most` is how many drafts the package can check, which may be none."""
        self.lengths = tuple(sorted({min(length, most) for length in device.lengths} - {0}))
        self._device = device
        self._seconds: dict[tuple[Kind, int], deque[float]] = defaultdict(lambda: deque(maxlen=KEPT))

    def record(self, kind: Kind, length: int, seconds: float) -> None:
        self._seconds[kind, length].append(seconds)

    def up_to(self, room: int, kind: Kind) -> dict[int, float]:
        """For each number of drafts that there is room for."""
        return {length: self._cost(kind, length) for length in self.lengths if length <= room}

    def _cost(self, kind: Kind, length: int) -> float:
        drafted, plain, device = self._seconds[kind, length], self._seconds[kind, 0], self._device
        assumed = 1 + device.fixed + device.per_token * length * math.sqrt(kind.batch)
        if not device.timed or min(len(drafted), len(plain)) < SEEN:
            return assumed
        # However cheap the step, weak guesses do not pay in a batch or when sampling.
        return max(min(drafted) / min(plain), assumed if kind.batch > 1 or kind.sampled else 1.0)
