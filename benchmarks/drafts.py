"""Tokens per second with drafts and without, on real prompts; and what a step with drafts costs.

    python benchmarks/drafts.py PACKAGE [--draft SMALLER_PACKAGE]

The two take turns on the same prompts, with prefill included and the prefix cache off. A package with random weights
repeats itself, so pass --rounds 0 for it, which prints only the step times.
"""

import argparse
import copy
import statistics
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from mobius.exporter.cli.common import table
from mobius.exporter.runtime import pool
from mobius.exporter.runtime.bench import encode_prompts, time_prompts
from mobius.exporter.runtime.draft_model import LENGTH
from mobius.exporter.runtime.drafts import HeadEngine
from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.runtime.settings import block_size, read_config, uses_cuda
from mobius.exporter.server import warmup

CART = """```python
def cart_total(items, discount, tax_rate):
    total = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("The quantity must be positive.")
        total += item["price"] * item["quantity"]
    if discount > 0:
        total = total - total * discount
    shipping = 0 if total > 50 else 4.99
    return round(total * (1 + tax_rate) + shipping, 2)
```"""
USERS = """```javascript
async function loadUser(id) {
  const response = await fetch(`/api/users/${id}`);
  if (!response.ok) {
    console.log("The request failed with status " + response.status);
    return null;
  }
  const user = await response.json();
  return { name: user.name, email: user.email, active: user.lastSeen > cutoff };
}
```"""
NOTICE = (
    "The library will be closed from Friday to Sunday while the heating is replaced. Books that are due in that time "
    "may be returned on the following Tuesday without a fine. The reading group will meet in the town hall instead, "
    "at the usual hour, and the children's story morning moves to the school across the road."
)
LETTER = (
    "Thank you for you're letter of last week. We has looked into the problem with your order, and we found that the "
    "parcel were sent to your old address. A new one will leave our warehouse tomorrow, and it should reaches you "
    "within three days. We are sorry for the trouble, and we have refunded the cost of delivery."
)
REUSE = [
    f"Rename the variable total to amount in this function.\n\n{CART}",
    f"Change this code to use console.error instead of console.log.\n\n{USERS}",
    f"Repeat the following notice exactly.\n\n{NOTICE}",
    f"Correct the mistakes in this letter.\n\n{LETTER}",
    f"Change the shipping cost to 6.50 and show the updated function.\n\n{CART}",
    f"Add a comment at the top of this function, and show the result.\n\n{USERS}",
    f"Quote this letter in full.\n\n{LETTER}",
    f"Rewrite this notice with Wednesday in place of Tuesday.\n\n{NOTICE}",
]
CHAT = [
    "Why do cats purr?",
    "I have a job interview tomorrow and I am nervous. What can I do?",
    "Tell me a story about a robot who learns to paint.",
    "What caused the fall of the Roman Empire?",
    "Suggest a hobby for someone who sits at a desk all day.",
    "How do ocean tides work?",
    "Is it better to rent or to buy a home?",
    "Describe a perfect Sunday morning.",
]
GREEDY = Sampling(128, temperature=0, repetition_penalty=1)
SAMPLED = replace(GREEDY, temperature=0.7, top_k=20, top_p=0.95)
WORK = {"reuse": (REUSE, GREEDY), "chat": (CHAT, GREEDY), "chat, sampled": (CHAT[:4], SAMPLED)}


def engines(package, batch, draft):
    """One that drafts, warmed up as a server is, and one that does not. Where they can, both use one GenAI Engine."""
    blocks = batch * 1024 // block_size(read_config(package))
    settings = {"prefix_caching": False, "num_blocks": blocks + 8, "max_batch_size": batch}
    overlay = {"engine": {"dynamic_batching": settings}}
    drafting, room = pool.load(package, draft, overlay)
    if isinstance(drafting, HeadEngine):
        both = drafting, pool.load(package, False, overlay)[0]
    else:
        both = drafting, copy.copy(drafting)
        both[1].__class__ = Engine
    return both, warmup.shapes(room, 1024) if uses_cuda(drafting.config) else []


def step_ms(engine, prompt, batch, drafts, sampling):
    """With drafts that are wrong, so that every step is of the same length."""
    requests, times = [engine.submit(prompt, replace(sampling, min_generated_tokens=1)) for _ in range(batch)], []
    while len(engine.step()) < batch:
        pass
    for _ in range(24):
        start = time.perf_counter()
        for request in requests:
            engine.propose(request, [1] * drafts)
        events = engine.step()
        times.append(time.perf_counter() - start)
        if any(event.finish for event in events):
            break
    for request in requests:
        engine.close(request)
    return 1000 * statistics.median(times[len(times) // 4 :])


def step_table(engine, prompt, contexts):
    lengths = sorted({min(length, engine.max_drafts) for length in (0, 4, 7)})
    rows = [["Step, ms", *(f"{length} drafts" for length in lengths)]]
    cases = {f"batch {batch}": (prompt, batch, GREEDY) for batch in (1, 2, 4)} | {"sampled": (prompt, 1, SAMPLED)}
    cases |= {f"after {count:,} tokens": (list(islice(cycle(prompt), count)), 1, GREEDY) for count in contexts}
    for name, (tokens, batch, sampling) in cases.items():
        times = [step_ms(engine, tokens, batch, length, sampling) for length in lengths]
        rows.append([name, *(f"{ms:.2f} ({ms / times[0]:.2f}x)" for ms in times)])
    return table(rows)


def break_even(drafter, engine, prompt):
    """Times whole rounds, each of which takes the small model's drafts back. Acceptance is per drafted token."""
    plain, times = step_ms(engine, prompt, 1, 0, GREEDY), []
    request = engine.submit(prompt, replace(GREEDY, max_generated_tokens=256, min_generated_tokens=1))
    while not (events := engine.step()):
        pass
    tokens = [*prompt, events[0].token]
    while len(times) < 40 and not events[-1].finish:
        start = time.perf_counter()
        drafts = drafter.guess(tokens, LENGTH)
        guessed = time.perf_counter()
        engine.propose(request, [int(drafts[0] == 0), *drafts[1:]])
        events = engine.step()
        tokens += [event.token for event in events]
        times.append((1000 * (guessed - start), 1000 * (time.perf_counter() - start)))
    engine.close(request)
    small, whole = map(statistics.median, zip(*times[len(times) // 4 :], strict=True))

    def speedup(rate):
        """After a round that is all right, the small model has one more token to read."""
        return sum(rate**i for i in range(LENGTH + 1)) * plain / (whole + rate**LENGTH * small / LENGTH)

    even = next((f"at {percent}% acceptance" for percent in range(101) if speedup(percent / 100) >= 1), "never")
    gains = ", ".join(f"{speedup(rate):.2f}x at {rate:.0%}" for rate in (0.6, 0.7, 0.8))
    return (
        f"\nA round of {LENGTH} drafts takes {whole:.2f} ms, {small:.2f} of them in the small model; "
        f"a plain step takes {plain:.2f}.\nIt breaks even {even}, and gives {gains}."
    )


def compare(drafting, plain, prompts, batch, sampling, rounds):
    """Each group of prompts gets the median of its rounds, so that one stall does not count."""
    groups = [prompts[first : first + batch] for first in range(0, len(prompts), batch)]
    rounds *= 4 if len(groups) == 1 else 1  # which is over in a moment
    timings, before = {drafting: [[] for _ in groups], plain: [[] for _ in groups]}, drafting.speculative_stats()
    for turn in range(rounds):
        for i, group in enumerate(groups):
            for engine in (drafting, plain)[:: (-1) ** (turn + i)]:
                timings[engine][i].append(time_prompts(engine, group, batch, sampling))

    def rate(engine, turns=slice(None)):
        medians = (statistics.median(x.tokens_per_second for x in runs[turns]) for runs in timings[engine])
        return statistics.harmonic_mean(medians)

    ratios = [rate(drafting, slice(i, i + 1)) / rate(plain, slice(i, i + 1)) for i in range(rounds)]
    after = drafting.speculative_stats()
    accepted, proposed = (after[name] - before[name] for name in ("draft_tokens_accepted", "draft_tokens_proposed"))
    return [
        f"{rate(plain):,.0f}",
        f"{rate(drafting):,.0f}",
        f"{rate(drafting) / rate(plain):.3f}",
        f"{min(ratios):.3f} to {max(ratios):.3f}",
        f"{statistics.mean(x.drafted for runs in timings[drafting] for x in runs):.0%}",
        f"{accepted / proposed:.0%}" if proposed else "none sent",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("--draft", type=Path, help="a smaller, dynamic package")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 64], help="default: 1 4 64")
    parser.add_argument("--contexts", type=int, nargs="+", default=[], help="also time steps after so many tokens")
    args = parser.parse_args()
    (drafting, plain), shapes = engines(args.package, max(4, *args.batches), args.draft or True)
    print(step_table(plain, encode_prompts(args.package, REUSE)[0], args.contexts), flush=True)
    if args.draft:
        print(break_even(drafting.drafter, plain, encode_prompts(args.package, REUSE)[0]), flush=True)
    if not args.rounds:
        return
    for engine in (drafting, plain) if isinstance(drafting, HeadEngine) else [drafting]:
        warmup.warm_up(engine, shapes)
    rows = [["Prompts", "Batch", "Plain, tokens/s", "Drafted", "Ratio", "By round", "From drafts", "Accepted"]]
    for name, (texts, sampling) in WORK.items():
        prompts = encode_prompts(args.package, texts)
        for batch in args.batches if sampling is GREEDY else args.batches[:1]:
            rows.append([name, str(batch), *compare(drafting, plain, prompts, batch, sampling, args.rounds)])
    print(f"\n{table(rows)}")


if __name__ == "__main__":
    main()
