"""Tokens per second of the bare Engine, and of the same requests streamed through `mobius serve`.

    python benchmarks/http_overhead.py PACKAGE

Each runs alone, in a process of its own, and this one is the client. Every round has new random prompts, so the prefix
cache never helps. The first round warms up; the result is the median of the others.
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
from pathlib import Path

import numpy as np

from mobius.exporter.runtime.engine import Engine, Sampling, read_config


def bare(package, rounds, new_tokens):
    engine, rates = Engine(package), []
    for prompts in rounds:
        start = time.perf_counter()
        replies = engine.generate(prompts, Sampling(new_tokens, new_tokens, temperature=0))
        rates.append(sum(map(len, replies)) / (time.perf_counter() - start))
    return rates


def served(package, rounds, new_tokens):
    command = [sys.executable, "-c", "from mobius.exporter.cli import main; main()", "serve", package, "--port", "0"]
    start, rates = time.perf_counter(), []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"MOBIUS_API_KEY": ""}
    ) as server:
        try:
            ready = re.search(r":(\d+)/v1$", server.stdout.readline()) or sys.exit("The server did not start.")
            print(f"The server was warm after {time.perf_counter() - start:.1f} s.", flush=True)
            options = {"max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
            options |= {"stream": True, "stream_options": {"include_usage": True}}
            for prompts in rounds:
                bodies = [json.dumps({"prompt": prompt, **options}) for prompt in prompts]
                start = time.perf_counter()
                streams = asyncio.run(post_all(int(ready[1]), bodies))
                rates.append(len(prompts) * new_tokens / (time.perf_counter() - start))
                for stream in streams:
                    if f'"completion_tokens": {new_tokens},'.encode() not in stream:
                        sys.exit(f"A request failed: {stream[-300:]}")
            chunks = sum(stream.count(b'"finish_reason": null') for stream in streams)
            print(f"A chunk held {len(prompts) * new_tokens / chunks:.2f} tokens on average.")
        finally:
            server.terminate()
    return rates


async def post_all(port, bodies):
    """Raw sockets, so that the client's own parsing is not what gets timed."""

    async def post(body):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        stream = await reader.read()
        writer.close()
        return stream

    return await asyncio.gather(*map(post, bodies))


def report(name, rates):
    median = statistics.median(rates[1:])
    print(f"{name}: {median:,.0f} tokens/s (rounds: {', '.join(f'{rate:,.0f}' for rate in rates)})", flush=True)
    return median


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("package", type=Path)
    for name, default in {"requests": 128, "prompt-tokens": 512, "new-tokens": 128, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    vocabulary = read_config(args.package)["model"]["vocab_size"]
    shape = (1 + args.rounds, args.requests, args.prompt_tokens)
    work = (args.package, np.random.default_rng(0).integers(vocabulary, size=shape).tolist(), args.new_tokens)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        engine = report("Engine", pool.submit(bare, *work).result())
    print(f"HTTP / Engine: {report('HTTP', served(*work)) / engine:.1%}")


if __name__ == "__main__":
    main()
