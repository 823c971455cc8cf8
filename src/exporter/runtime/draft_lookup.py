"""Prompt lookup: guess that a reply goes on as it did where its last tokens came up before."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from operator import mul

LONGEST_MATCH = 16  # a longer one is no surer
DOUBT = 6  # after a match of n tokens, the next is right about n times in n + DOUBT
MEMORY = 8  # guesses that a request's record spans
USUAL = 0.6  # the record of a request that does as DOUBT expects


class Lookup:
    """One request's tokens, as the characters of a string: str.rfind is so fast that they need no index."""

    def __init__(self) -> None:
        self._text = ""
        self._next = self.matched = 0  # the `matched` tokens before `_next` are also the last ones
        self.record = USUAL  # how often recent guesses were right, whether or not they were sent as drafts

    def follow(self, tokens: Sequence[int]) -> None:
        """Catch up with the prompt and the reply so far."""
        if not (new := "".join(chr(x % 0x110000) for x in tokens[len(self._text) :])):
            return
        self._text = text = self._text + new
        right = self.matched > 0 and text.startswith(new, self._next)
        if self.matched > 1:
            self.record += ((text[self._next] == new[0]) - self.record) / MEMORY
        if right:
            self._next, self.matched = self._next + len(new), min(self.matched + len(new), LONGEST_MATCH)
            return
        self.matched, end = 0, len(text) - 1
        while self.matched < LONGEST_MATCH and (start := text.rfind(text[-self.matched - 1 :], 0, end)) >= 0:
            self.matched += 1
            self._next = end = start + self.matched  # a longer match cannot end later

    def guess(self, length: int) -> list[int]:
        """A match that reaches the end of the text is a cycle. With no match, the guess is only padding."""
        found = self._text[self._next : self._next + length]
        return list(map(ord, (found * length)[:length]))


@cache
def _expected(matched: int, length: int) -> float:
    """How many of that many drafts a usual request accepts."""
    return math.fsum(accumulate((n / (n + DOUBT) for n in range(matched, matched + length)), mul))


def best_length(lookups: Sequence[Lookup], costs: Mapping[int, float]) -> int:
    """How many drafts each request should get, which may be none, for the least mean time per token.

    By that measure, a request that gains much does not get to slow several that gain nothing.
    """
    best, least = 0, 1.0
    for length, cost in costs.items():
        steps = sum(1 / (1 + _expected(x.matched, length) * x.record / USUAL) for x in lookups) / len(lookups)
        if steps * cost < least:
            best, least = length, steps * cost
    return best
