"""Speculative decoding: which requests get drafts, and when. The Engine checks them, so they change no reply."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mobius.exporter.genai_config import recurrent_chunk
from mobius.exporter.runtime.draft_costs import CPU, CUDA, Costs, Kind
from mobius.exporter.runtime.draft_lookup import Lookup, best_length
from mobius.exporter.runtime.engine import Engine, Event, Request, Sampling
from mobius.exporter.runtime.generators import open_engine
from mobius.exporter.runtime.settings import block_size, paged_settings, read_config, uses_cuda

MAX_BATCH = 4  # in a larger one, the requests with no guess lose more than the others gain
MAX_TOP_K = 256  # checking a sampled draft sorts this many logits for each of its tokens


def start(package: Path, draft: bool | Path, overlay: dict[str, Any] | None = None) -> Engine:
    """An Engine that drafts in the way that suits the package, with the smaller package `draft`, or not at all."""
    config, overlay = read_config(package), overlay or {}
    if not paged_settings(config) and isinstance(draft, bool):
        return open_engine(package, overlay)  # only a paged cache can take drafts back
    if "mtp" in config["model"] and config["model"]["mtp"].get("enabled", True):
        if draft is True:
            return HeadEngine(package, overlay)
        chunk = recurrent_chunk(block_size(config), uses_cuda(config))  # the prefix cache comes back
        model = {**overlay.get("model", {}), "mtp": {"enabled": False}}
        overlay = {"search": {"chunk_size": chunk}, **overlay, "model": model}
    if isinstance(draft, Path):
        from mobius.exporter.runtime.draft_model import ModelEngine  # which builds on this module

        return ModelEngine(package, overlay, draft)
    return (LookupEngine if draft else Engine)(package, overlay)


def _settings(engine: Engine, sampling: Sampling) -> dict[str, Any]:
    """A request's own, over the package's. A greedy one has a top_k of 1."""
    own = {name: value for name, value in vars(sampling).items() if value is not None}
    chosen = {"top_k": 50, **engine.config.get("search", {}), **own}
    sampled = ("temperature" in own or chosen.get("do_sample")) and chosen.get("temperature", 1) > 0
    return chosen if sampled else {**chosen, "top_k": 1}


def _seeded(settings: dict[str, Any]) -> bool:
    """On CUDA a drafted step draws from another random stream than a plain one, and load decides which a step is."""
    return bool(settings["top_k"] != 1 and settings.get("seed", settings.get("random_seed", -1)) >= 0)


def _takes_drafts(settings: dict[str, Any]) -> bool:
    altered = settings.get("repetition_penalty", 1) != 1 or settings.get("no_repeat_ngram_size")
    return 0 < settings["top_k"] <= MAX_TOP_K and not (altered or "json_schema" in settings or _seeded(settings))


@dataclass
class Turn:
    tokens: list[int]  # the prompt and the reply so far
    first: int  # the length from which it may have drafts
    limit: int  # the length at which it ends
    sampled: bool
    lookup: Lookup = field(default_factory=Lookup)

    @property
    def room(self) -> int:
        """For drafts. With the Engine's own token they must fit the limit, so they need no extra block."""
        return self.limit - len(self.tokens) - 1 if len(self.tokens) >= self.first else 0


def _kind(turns: Sequence[Turn]) -> Kind:
    longest = max(len(turn.tokens) for turn in turns)
    return Kind(len(turns), (longest >> 10).bit_length(), any(turn.sampled for turn in turns))


class LookupEngine(Engine):
    """Gives all requests the same number of drafts or none, since only such a step is replayed as a CUDA graph."""

    def __init__(self, package: Path, overlay: dict[str, Any] | None = None) -> None:
        super().__init__(package, overlay)
        self._device = CUDA if uses_cuda(self.config) else CPU
        self._costs = Costs(self._device, self.max_drafts)
        self._turns: dict[Request, Turn] = {}
        self._skip = False  # whether the next step goes without a search

    def draft_lengths(self, batch: int) -> tuple[int, ...]:
        """Every number of drafts that a step of this many requests may have."""
        return self._costs.lengths if batch <= MAX_BATCH else ()

    def submit(self, prompt: Sequence[int], sampling: Sampling) -> Request:
        request = super().submit(prompt, sampling)
        limit = min(len(prompt) + sampling.max_generated_tokens, self.max_length)
        settings = _settings(self, sampling)
        first = len(prompt) + (sampling.min_generated_tokens or 1) if _takes_drafts(settings) else limit
        self._turns[request] = Turn(list(prompt), first, limit, sampled=settings["top_k"] != 1)
        return request

    def close(self, request: Request) -> None:
        super().close(request)
        self._turns.pop(request, None)

    def step(self) -> list[Event]:
        turns, skip, self._skip = self._turns, self._skip, False
        may_draft = turns and not skip and self.draft_lengths(len(turns))
        if may_draft and (room := min(turn.room for turn in turns.values())) > 0:
            kind = _kind(listed := list(turns.values()))
            guesses = self.guess(listed, room, kind)
            self._skip = self._device.quick and len(turns) > 1 and not guesses
            begun = time.perf_counter()
            for request, tokens in zip(turns, guesses, strict=False):
                self.propose(request, tokens)
            events = super().step()
            self._costs.record(kind, len(guesses[0]) if guesses else 0, time.perf_counter() - begun)
        else:
            events = super().step()
        for event in events:
            if event.token is not None and event.request in turns:
                turns[event.request].tokens.append(event.token)
        return events

    def guess(self, turns: list[Turn], room: int, kind: Kind) -> list[list[int]]:
        """Drafts for each of the turns, or for none."""
        for turn in turns:
            turn.lookup.follow(turn.tokens)
        length = best_length([turn.lookup for turn in turns], self._costs.up_to(room, kind))
        return [turn.lookup.guess(length) for turn in turns] if length else []


class HeadEngine(Engine):
    """GenAI drafts by itself with a package's MTP head. Its drafts are withdrawn while a request has a seed."""

    def __init__(self, package: Path, overlay: dict[str, Any] | None = None) -> None:
        super().__init__(package, overlay)
        self._seeded: set[Request] = set()

    def submit(self, prompt: Sequence[int], sampling: Sampling) -> Request:
        request = super().submit(prompt, sampling)
        if _seeded(_settings(self, sampling)):
            self._seeded.add(request)
        return request

    def step(self) -> list[Event]:
        self._seeded &= self._open
        for request in self._open if self._seeded else ():
            self.propose(request, [])
        return super().step()
