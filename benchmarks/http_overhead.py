"""`mobius serve` against the bare Engine, against itself when just started, and against itself after mixed load.

    python benchmarks/http_overhead.py PACKAGE

Each runs alone, in a process of its own, and this one is the client. Every round has new random prompts, so the prefix
cache never helps, and replies of a fixed length, which get no drafts. The first round is cold; warm is the median of
the others. One request at a time is timed right after that first round, and again after the mixed load.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from commands import MOBIUS

from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.runtime.settings import block_size, paged_settings, read_config


def bare(package, rounds, new_tokens):
    engine, rates = Engine(package), []
    for prompts in rounds:
        start = time.perf_counter()
        replies = engine.generate(prompts, Sampling(new_tokens, new_tokens, temperature=0))
        rates.append(sum(map(len, replies)) / (time.perf_counter() - start))
    return rates


@contextmanager
def serving(package):
    """A server's port, and the seconds that it took to be warm."""
    command = [*MOBIUS, "serve", package, "--port", "0"]
    start, env = time.perf_counter(), os.environ | {"MOBIUS_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            ready = re.search(r":(\d+)/v1$", server.stdout.readline()) or sys.exit("The server did not start.")
            yield int(ready[1]), time.perf_counter() - start
        finally:
            server.terminate()


def rate(port, prompts, lengths):
    """Tokens per second of requests that all arrive at once, each with the length of its reply."""
    options = {"ignore_eos": True, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    bodies = [json.dumps({"prompt": x, "max_tokens": n, **options}) for x, n in zip(prompts, lengths, strict=True)]
    start = time.perf_counter()
    streams = asyncio.run(post_all(port, bodies))
    seconds = time.perf_counter() - start
    for stream, length in zip(streams, lengths, strict=True):
        if f'"completion_tokens": {length},'.encode() not in stream:
            sys.exit(f"A request failed: {stream[-300:]}")
    return sum(lengths) / seconds


async def post(port, route, body):
    """A raw socket, so that the client's own parsing is not what gets timed."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    stream = await reader.read()
    writer.close()
    return stream


async def post_all(port, bodies):
    return await asyncio.gather(*(post(port, "completions", body) for body in bodies))


def mixed_load(port, draw, slots, contexts):
    """Beside one request of each context length, short ones that end one by one: every batch size at every width."""
    for context in contexts:
        lengths = [slots + 64, *range(32, 32 + slots - 1)]
        [prompt] = draw(1, context)
        rate(port, [prompt], [1])  # into the prefix cache, so that it is decoding by the time the others are
        rate(port, [prompt, *draw(slots - 1, 8)], lengths)


def report(name, rates):
    median = statistics.median(rates[1:])
    print(f"{name}: {median:,.0f} tokens/s (rounds: {', '.join(f'{rate:,.0f}' for rate in rates)})", flush=True)
    return median


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("package", type=Path)
    defaults = {"requests": 128, "prompt-tokens": 512, "new-tokens": 128, "rounds": 3, "longest-prompt": 32769}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--no-engine", action="store_true", help="leave out the bare Engine")
    args = parser.parse_args()
    config, random = read_config(args.package), np.random.default_rng(0)
    batching = paged_settings(config) or sys.exit("Export the package with --features paged-attention.")
    slots, block = batching.get("max_batch_size", 16), block_size(config)
    longest = min(args.longest_prompt, config["model"]["context_length"] - slots - 64)
    contexts = [8, *(length for i in range(12) if (length := (8 << i) * block + 1) <= longest)]

    def draw(count, length):
        return random.integers(config["model"]["vocab_size"], size=(count, length)).tolist()

    def alone(port):
        return statistics.median(rate(port, draw(1, 8), [args.new_tokens]) for _ in range(5))

    rounds = [draw(args.requests, args.prompt_tokens) for _ in range(1 + args.rounds)]
    with serving(args.package) as (port, seconds):
        print(f"The server was warm after {seconds:.1f} s.", flush=True)
        lengths = [args.new_tokens] * args.requests
        cold, fresh = rate(port, rounds[0], lengths), alone(port)
        warm = report("HTTP", [cold, *(rate(port, prompts, lengths) for prompts in rounds[1:])])
        print(f"Cold / warm: {cold / warm:.1%}", flush=True)
        mixed_load(port, draw, slots, contexts)
        worn = alone(port)
    print(f"One request: {fresh:,.0f} tokens/s, and {worn:,.0f} after batches of 1 to {slots} at contexts {contexts}")
    print(f"After mixed load / fresh: {worn / fresh:.1%}", flush=True)
    if not args.no_engine:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            engine = report("Engine", pool.submit(bare, args.package, rounds, args.new_tokens).result())
        print(f"HTTP / Engine: {warm / engine:.1%}")


if __name__ == "__main__":
    main()
