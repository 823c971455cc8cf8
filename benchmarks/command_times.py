"""Seconds that each command takes on a finished package, start-up included.

    python benchmarks/command_times.py PACKAGE [--turns N] [--skip verify ...]

Each figure is the median of the turns. The package's context must hold 6,000 tokens. Needs the serve and verify extras.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import time
from collections import defaultdict

from commands import MOBIUS
from http_overhead import post, serving

SENTENCE = "The ferry left the harbour at a quarter past six, twenty minutes late. "  # about 16 tokens
FIELDS = {f"field_{i}": {"type": "string", "description": SENTENCE} for i in range(200)}


def chat(*texts, **options):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": messages, "max_tokens": 8, "temperature": 0, **options}


def tool(i):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    return {"type": "function", "function": {"name": f"tool_{i}", "description": SENTENCE, "parameters": parameters}}


def schema(properties):
    return {"type": "json_schema", "json_schema": {"schema": {"type": "object", "properties": properties}}}


REQUESTS = {  # in this order, to one server
    "a short chat": chat(SENTENCE),
    "a chat of 201 messages": chat(*[SENTENCE] * 201),
    "its next turn": chat(*[SENTENCE] * 203),
    "64 tools": chat(SENTENCE, tools=[tool(i) for i in range(64)]),
    "a schema of 200 fields": chat(SENTENCE, response_format=schema(FIELDS)),
    "the next schema": chat(SENTENCE, response_format=schema({"city": {"type": "string"}})),
}


def command(*arguments):
    """Seconds until its first byte of output, and until it has ended."""
    start = time.perf_counter()
    with subprocess.Popen([*MOBIUS, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        first = time.perf_counter() - start
        process.communicate()
    if process.returncode:
        raise SystemExit(f"mobius {arguments[0]} exited with {process.returncode}.")
    return first, time.perf_counter() - start


def time_help(package):
    yield "the slowest --help", max(command(name, "--help")[1] for name in ("run", "serve", "verify", "bench"))


def time_run(package):
    for count in (1, 250):
        first, whole = command("run", package, SENTENCE * count, "--max-tokens", "32", "--temperature", "0")
        yield f"run, {count} sentences, first token", first
        yield f"run, {count} sentences, up to 32 tokens", whole


def time_serve(package):
    with serving(package) as (port, seconds):
        yield "serve, until healthy", seconds
        for name, body in REQUESTS.items():
            start = time.perf_counter()
            status = asyncio.run(post(port, "chat/completions", json.dumps(body))).split()[1].decode()
            yield f"serve, {name}{'' if status == '200' else f' (status {status})'}", time.perf_counter() - start


def time_verify(package):
    yield "verify", command("verify", package)[1]


def time_bench(package):
    yield "bench", command("bench", package)[1]


def main():
    timers = {"help": time_help, "run": time_run, "serve": time_serve, "verify": time_verify, "bench": time_bench}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("--turns", type=int, default=3, help="default: 3")
    parser.add_argument("--skip", nargs="+", choices=timers, default=[])
    args, times = parser.parse_args(), defaultdict(list)
    for timer in [timer for name, timer in timers.items() if name not in args.skip] * args.turns:
        for name, seconds in timer(args.package):
            times[name].append(seconds)
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
