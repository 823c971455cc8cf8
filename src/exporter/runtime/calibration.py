"""The range of each channel of the cache, measured by running the model on a built-in text."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from mobius.components.dtypes import Array
from mobius.components.errors import Refused
from mobius.components.rope import Rope
from mobius.exporter.runtime.sample import CHATS, PROSE, SNIPPETS
from mobius.exporter.runtime.session import Session, shuffled_pages
from mobius.exporter.runtime.text import Text


def measure_ranges(package: Path, rope: Rope) -> list[Array]:
    """`[heads, size]` for key 0, value 0, key 1 and so on, from a CPU package with a wide cache."""
    text, session = Text(package), Session(package)
    # Each text starts a sequence, since a sequence's first token has keys and values like no other.
    sequences = [text.encode(snippet) for snippet in SNIPPETS]
    for chat in ([{"role": "user", "content": PROSE}], CHATS[1]):
        with suppress(Refused):  # there is no template, or it takes no such chat
            sequences.append(text.encode_chat(chat))
    sequences = [tokens[: min(session.config["model"]["context_length"], 512)] for tokens in sequences]
    session.allocate(shuffled_pages(list(map(len, sequences)), session.block_size))
    for index, tokens in enumerate(sequences):
        session.step({index: tokens})
    buffers = map(np.concatenate, zip(*map(session.cache, range(len(sequences))), strict=True))
    return [_floored(np.abs(x if i % 2 else _at_any_position(x, rope)).max(0)) for i, x in enumerate(buffers)]


def _at_any_position(keys: Array, rope: Rope) -> Array:
    """RoPE turns pairs of channels, so at some position either one holds the pair's whole length."""
    turned = np.arange(rope.size)
    partners = turned ^ 1 if rope.interleaved else np.roll(turned, rope.size // 2)
    return np.concatenate([np.hypot(keys[..., turned], keys[..., partners]), keys[..., rope.size :]], axis=-1)


def _floored(ranges: Array) -> Array:
    """A channel that this text left quiet may speak up in another."""
    floored: Array = np.maximum(ranges, np.median(ranges, axis=1, keepdims=True) / 2 + 1e-6)
    return floored
