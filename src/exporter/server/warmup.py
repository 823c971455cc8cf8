"""Runs the shapes of steps once, before any client waits for them.

On CUDA a new batch size stalls for about 70 ms, and the first 64 shapes that the Engine sees are the only ones that
ever get a CUDA graph. A shape is a batch size, a number of drafts, and a block-table width: 8, 16, 32... blocks, set by
the longest request.
"""

from mobius.exporter.runtime.drafts import HeadEngine, LookupEngine
from mobius.exporter.runtime.engine import Engine, Request, Sampling
from mobius.exporter.runtime.pool import Pool

LONGEST_PROMPT = 32769
STEPS = 3  # a shape is run, then captured, then replayed
REPLY = 64  # tokens; more than any shape's steps give, even if every draft is right


def shapes(pool: Pool, max_length: int) -> list[tuple[int, int]]:
    """Each batch size with its longest prompt. Graphs gain most on small batches; the full one is the most common."""
    prompts = [1, *(width * pool.block_size + 1 for width in (8 << i for i in range(12)))]
    prompts = [length for length in prompts if length <= LONGEST_PROMPT and length + REPLY <= max_length]
    wanted = [
        *((1, length) for length in prompts),
        *((pool.slots, length) for length in prompts[:1]),
        *((batch, length) for length in prompts[:3] for batch in range(2, 9)),
        *((batch, length) for length in prompts[:1] for batch in range(9, pool.slots)),
    ]
    return [
        (batch, length)
        for batch, length in dict.fromkeys(wanted)
        if batch <= pool.slots
        and pool.blocks_for(length + REPLY) + (batch - 1) * pool.blocks_for(1 + REPLY) <= pool.blocks
    ]


def warm_up(engine: Engine, shapes: list[tuple[int, int]]) -> None:
    for batch, length in shapes:
        _decode(engine, batch, length)
    engine.generate([[0]], Sampling(2, 2, temperature=1, top_k=2, top_p=0.9))


def _decode(engine: Engine, batch: int, length: int) -> None:
    """A request's minimum length keeps it from ending, and from having drafts, until the plain steps are done."""
    plain = 0 if isinstance(engine, HeadEngine) else STEPS  # with a head, nearly every step has drafts

    def submit(prompt: list[int], least: int) -> Request:
        return engine.submit(prompt, Sampling(REPLY, least, temperature=0, repetition_penalty=1))

    requests = [submit([0] * length, 2 + plain)]
    while not engine.step():  # until the long prompt is read
        pass
    requests += [submit([0], 1 + plain) for _ in range(batch - 1)]
    for _ in range(1 + (plain or 1 + STEPS)):
        engine.step()
    for drafts in engine.draft_lengths(batch) * STEPS if isinstance(engine, LookupEngine) else ():
        for request in requests:
            engine.propose(request, [1] * drafts)
        if any(event.finish for event in Engine.step(engine)):  # with these drafts, not the lookup's
            break
    for request in requests:
        engine.close(request)


def warm_prefill(engine: Engine) -> None:
    """Each of these sizes of step stalls when it is new.

    Products time their variants at every size up to 64, and the MoE and integer kernels, for seconds, at each power of
    two. In between, cuBLAS loads each of its kernels on first use.
    """
    longest = min(engine.capabilities.max_scheduled_tokens, engine.max_length - 1)
    sizes = (*range(2, 64), *range(64, 1024, 32), *(1 << bits for bits in range(10, longest.bit_length() + 1)))
    for token, size in enumerate(sorted({min(size, longest) for size in sizes}), 1):  # no two share a prefix
        engine.generate([[token % engine.config["model"]["vocab_size"]] * size], Sampling(1, temperature=0))
