"""How many requests, and how many tokens, an Engine can hold at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobius.exporter.runtime.drafts import HeadEngine, start
from mobius.exporter.runtime.engine import Engine
from mobius.exporter.runtime.settings import block_size, is_recurrent, paged_settings, read_config


@dataclass(frozen=True)
class Pool:
    slots: int
    blocks: int
    block_size: int

    def blocks_for(self, tokens: int) -> int:
        """A request's last token is never cached."""
        return -(-(tokens - 1) // self.block_size)


def load(package: Path, draft: bool | Path = False, overlay: dict[str, Any] | None = None) -> tuple[Engine, Pool]:
    """`overlay` is for a paged package's `engine` section."""
    config = read_config(package)
    batching, size = paged_settings(config), block_size(config)
    if batching is None:
        # A static batch admits nobody until all of it has finished, and pads its shorter prompts.
        engine = start(package, draft)
        return engine, Pool(1, -(-engine.max_length // size), size)
    context = config["model"]["context_length"]
    # The Engine reveals its pool only as min(context, pool tokens + 1), so it is told of a context that a full batch
    # would fill. Engine.submit still holds each request to the true one.
    wide = max(context, min((context + size) * max(batching.get("max_batch_size", 16), 2), 1 << 24))
    engine = start(package, draft, {**(overlay or {}), "model": {"context_length": wide}})
    known = engine.capabilities
    pool = Pool(known.configured_max_batch_size, -(-(known.max_request_length - 1) // size), size)
    if is_recurrent(config) and not isinstance(engine, HeadEngine):
        # With recurrent states, a prefix hit waits for ever unless the pool holds it as well as the whole prompt.
        engine.max_length = min(engine.max_length, pool.blocks // 2 * size)
    return engine, pool
