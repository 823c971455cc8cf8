"""Runs the shapes of steps once, before any client waits for them.

On CUDA a new batch size stalls for about 70 ms, and the first 64 pairs of batch size and block-table width that the
Engine sees are the only ones that ever get a CUDA graph. Widths are 8, 16, 32... blocks, set by the longest request.
"""

from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.runtime.pool import Pool

LONGEST_PROMPT = 32769
STEPS = 3  # a shape is run, then captured, then replayed


def shapes(pool: Pool, max_length: int) -> list[tuple[int, int]]:
    """Each batch size with its longest prompt. Graphs gain most on small batches; the full one is the most common."""
    prompts = [1, *(width * pool.block_size + 1 for width in (8 << i for i in range(12)))]
    prompts = [length for length in prompts if length <= LONGEST_PROMPT and length + 2 * STEPS <= max_length]
    wanted = [
        *((1, length) for length in prompts),
        *((pool.slots, length) for length in prompts[:1]),
        *((batch, length) for length in prompts[:3] for batch in range(2, 9)),
        *((batch, length) for length in prompts[:1] for batch in range(9, pool.slots)),
    ]
    return [
        (batch, length)
        for batch, length in dict.fromkeys(wanted)
        if batch <= pool.slots and pool.blocks_for(length + 2 * STEPS) + batch - 1 <= pool.blocks
    ]


def warm_up(engine: Engine, shapes: list[tuple[int, int]]) -> None:
    greedy = Sampling(2 * STEPS, 2 * STEPS, temperature=0)
    for batch, length in shapes:
        requests = [engine.submit([0] * length, greedy)]
        while not engine.step():  # until the long prompt is read
            pass
        requests += [engine.submit([0], greedy) for _ in range(batch - 1)]
        for _ in range(1 + STEPS):
            engine.step()
        for request in requests:
            engine.close(request)
    engine.generate([[0]], Sampling(2, 2, temperature=1, top_k=2, top_p=0.9))


def warm_prefill(engine: Engine) -> None:
    """The MoE and integer kernels spend seconds timing their variants at the first step of each new size."""
    longest = min(engine.capabilities.max_scheduled_tokens, engine.max_length - 1)
    for bits in range(1, longest.bit_length() + 1):
        engine.generate([[bits] * min(1 << bits, longest)], Sampling(1, temperature=0))
