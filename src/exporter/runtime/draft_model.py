"""`--draft OUT2`: a smaller model guesses for a lone request, wherever prompt lookup has no guess.

It runs in og.Generator, which takes rejected tokens back by moving an index. The Engine's rewind drops a request's
cache and reads its last block again, in a step that is never a CUDA graph.
"""

from pathlib import Path
from typing import Any

import numpy as np

from mobius.components.errors import Problem, refuse_any
from mobius.exporter.runtime.draft_costs import Kind
from mobius.exporter.runtime.drafts import LookupEngine, Turn
from mobius.exporter.runtime.engine import loading
from mobius.exporter.runtime.settings import is_recurrent, paged_settings, read_config, uses_cuda
from mobius.exporter.runtime.text import Text

LENGTH = 4
LONGEST = 8192  # tokens; the small model's cache is allocated whole
CHUNK = 256  # a dynamic graph returns logits for every token that it reads
ROUNDS, REST = 8, 64  # after so many rounds with under one accepted draft each, it rests for so many tokens


class Drafter:
    """Keeps one sequence, so a request also reuses what it shares with the one before."""

    def __init__(self, package: Path) -> None:
        config = read_config(package)
        self.longest, self._size = min(config["model"]["context_length"], LONGEST), config["model"]["vocab_size"]
        capture = {"session_options": {"provider_options": [{"cuda": {"enable_cuda_graph": "1"}}]}}
        with loading(package, {"model": {"decoder": capture}} if uses_cuda(config) else {}) as (og, self._model):
            settings = og.GeneratorParams(self._model)
            lengths = {"max_length": self.longest, "min_length": self.longest}  # so that it never stops by itself
            settings.set_search_options(**lengths, do_sample=False, repetition_penalty=1, no_repeat_ngram_size=0)
            self._generator = og.Generator(self._model, settings)
            self._held: list[int] = []  # what its cache holds
            self.guess([0] * min(CHUNK, self.longest // 2), LENGTH)  # takes its memory, and captures its step

    def guess(self, tokens: list[int], length: int) -> list[int]:
        held, generator, end = self._held, self._generator, min(len(self._held), len(tokens) - 1)
        start = max(0, end - LENGTH)
        start *= held[:start] == tokens[:start]
        same = next((i for i in range(start, end) if held[i] != tokens[i]), end)
        generator.rewind_to(same)
        new = np.minimum(np.asarray(tokens[same:], np.int32), self._size - 1)  # vocabularies are padded differently
        chunk = CHUNK if len(new) > 2 else 1  # two captured steps are quicker than one that is not
        for first in range(0, len(new), chunk):
            generator.append_tokens(new[first : first + chunk])
        drafts = []
        for _ in range(length):
            generator.generate_next_token()
            drafts.append(int(generator.get_next_tokens()[0]))
        self._held = tokens + drafts[:-1]
        return drafts


class ModelEngine(LookupEngine):
    def __init__(self, package: Path, overlay: dict[str, Any], small: Path) -> None:
        _check_pair(package, small)
        self.drafter = Drafter(small)  # first, since the Engine sizes its pool by the memory that is left
        super().__init__(package, overlay)
        self._length = min(LENGTH, self.max_drafts)
        self._turn: Turn | None = None
        self._asked = self._resume = 0  # the turn's length at the last round, and the one at which its rest ends
        self._accepted: list[int] = []

    def draft_lengths(self, batch: int) -> tuple[int, ...]:
        return tuple({*super().draft_lengths(batch), self._length if batch == 1 else 0} - {0})

    def guess(self, turns: list[Turn], room: int, kind: Kind) -> list[list[int]]:
        turn, length = turns[0], len(turns[0].tokens)
        if turn is not self._turn:
            self._turn, self._asked, self._resume, self._accepted = turn, 0, 0, []
        if self._asked:
            self._asked, self._accepted = 0, [*self._accepted[1 - ROUNDS :], length - self._asked - 1]
            if sum(self._accepted) < ROUNDS == len(self._accepted):
                self._resume, self._accepted = length + REST, []
        if (found := super().guess(turns, room, kind)) or len(turns) > 1:
            return found
        if room < self._length or not self._resume <= length < self.drafter.longest - LENGTH:
            return []
        self._asked, last = length, self.config["model"]["vocab_size"] - 1
        return [[min(token, last) for token in self.drafter.guess(turn.tokens, self._length)]]


def _check_pair(package: Path, small: Path) -> None:
    ours, theirs, problems = read_config(package), read_config(small), []
    if not paged_settings(ours):
        problems.append(Problem(f"{package} cannot check drafts.", "Export it with --features paged-attention."))
    if is_recurrent(theirs):
        problems.append(Problem(f"{small} cannot undo its recurrent state.", "Leave --draft out, and use an MTP head."))
    elif paged_settings(theirs):
        problems.append(Problem(f"{small} is paged, and would draft slowly.", "Export it without paged-attention."))
    if uses_cuda(ours) != uses_cuda(theirs):
        problems.append(Problem(f"{small} is for another device than {package}.", "Export both with the same --ep."))
    if Text(package).vocabulary != Text(small).vocabulary:
        problems.append(Problem(f"{small} has another tokenizer than {package}.", "Draft with a model of its family."))
    refuse_any(problems)
