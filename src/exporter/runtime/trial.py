"""The package's half of `mobius verify`: its replies to the built-in text, and its logits for both."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from mobius.components.dtypes import Array
from mobius.exporter.genai_config import HEAD_MODEL, MODEL, with_head
from mobius.exporter.runtime.checks import ROWS, RUN
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.generators import open_engine
from mobius.exporter.runtime.sample import PROSE
from mobius.exporter.runtime.session import Session, bytes_per_token, has_gpu, shuffled_pages
from mobius.exporter.runtime.settings import block_size, paged_settings, read_config, uses_cuda

LENGTH = 256  # about the least that a prompt has, where the context allows
REPLY = 24  # tokens generated for each prompt
CHUNK = 200  # tokens of a prompt in one step
MAX_WINDOW = 4096  # the text reaches past a sliding window up to this size


@dataclass(frozen=True)
class Trial:
    inputs: list[list[int]]  # each prompt with its reply, less the last token
    replies: list[list[int]]
    logits: Array  # of the last ROWS tokens of each input in turn
    where: str  # in the cache
    ran_on: str


def try_package(package: Path, encode: Callable[[str], list[int]], window: int) -> Trial:
    """One reply crosses a page boundary. The other follows a longer prompt, which outgrows any sliding `window`."""
    config = read_config(package)
    context_length, block = config["model"]["context_length"], block_size(config)
    count = min(REPLY, context_length // 2)
    boundary = min(max(block, LENGTH), (context_length - 2) // block * block) or context_length
    second = max(LENGTH, window if window <= MAX_WINDOW and window < context_length else 0) + 2 * RUN
    lengths = [min(length, context_length - count) for length in (boundary - count // 2, second)]
    texts = PROSE, "\n\n".join(PROSE.split("\n\n")[::-1]).lstrip()
    prompts = [list(islice(cycle(encode(text)), length)) for text, length in zip(texts, lengths, strict=True)]

    with _runnable(package, uses_cuda(config)) as (folder, ran_on):
        replies = _replies(folder, config, prompts, count, apart=0 < window < lengths[1])
        inputs = [[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
        logits = _graph_logits(folder, inputs, lengths)
    where = f"across the page boundary at {boundary}" if boundary < context_length else "within the only page"
    return Trial(inputs, replies, logits, where if paged_settings(config) else "with a dynamic cache", ran_on)


@contextmanager
def _runnable(package: Path, cuda: bool) -> Iterator[tuple[Path, str]]:
    if not cuda or has_gpu():
        yield package, "cuda" if cuda else "cpu"
        return
    from mobius.exporter.runtime.lowering import lower_package  # slow to import

    with tempfile.TemporaryDirectory(prefix="mobius-verify-") as folder:
        lower_package(package, Path(folder))
        yield Path(folder), "lowered"


def _replies(
    folder: Path, config: dict[str, Any], prompts: list[list[int]], count: int, apart: bool
) -> list[list[int]]:
    """From an Engine with no more pages than the prompts need.

    `apart` is for a window: beside a request that has outgrown it, none would reach the node that goes without it.
    """
    blocks = sum(-(-(len(prompt) + count) // block_size(config)) for prompt in prompts)
    if "mtp" in config["model"]:
        blocks = with_head(blocks, *(bytes_per_token(ir.load(folder / name)) for name in (MODEL, HEAD_MODEL)))
    overlay = {"engine": {"dynamic_batching": {"num_blocks": blocks}}} if paged_settings(config) else {}
    greedy = Sampling(count, count, temperature=0, repetition_penalty=1)
    engine, groups = open_engine(folder, overlay), [[prompt] for prompt in prompts] if apart else [prompts]
    replies = [reply for group in groups for reply in engine.generate(group, greedy)]
    if any(len(reply) != count for reply in replies):
        raise RuntimeError(f"the Engine gave {[len(reply) for reply in replies]} tokens, not {count} for each prompt")
    return replies


def _graph_logits(folder: Path, inputs: list[list[int]], prompt_lengths: list[int]) -> Array:
    """The sequences share each step: prompts go in by chunks, and then replies by single tokens."""
    session = Session(folder)
    session.allocate(shuffled_pages([len(tokens) for tokens in inputs], session.block_size))
    queues = [
        np.split(tokens, [*range(CHUNK, n, CHUNK), *range(n, len(tokens))])
        for tokens, n in zip(map(np.array, inputs), prompt_lengths, strict=True)
    ]
    kept: list[list[Array]] = [[] for _ in inputs]
    while any(queues):
        for i, logits in session.step({i: queue.pop(0).tolist() for i, queue in enumerate(queues) if queue}).items():
            kept[i] = [*kept[i], *logits][-ROWS:]
    return np.stack([row for rows in kept for row in rows])
