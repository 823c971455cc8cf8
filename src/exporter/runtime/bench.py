"""`mobius bench`: latency, throughput and memory of any GenAI package, through the Engine."""

import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mobius.components.errors import MobiusError, Problem, Refused
from mobius.exporter.jsonfile import read_object
from mobius.exporter.runtime import pool
from mobius.exporter.runtime.engine import Engine, Request, Sampling
from mobius.exporter.runtime.settings import read_config, uses_cuda
from mobius.exporter.runtime.text import Text

NO_PREFIX_CACHE = {"engine": {"dynamic_batching": {"prefix_caching": False}}}  # for prompts that come again


@dataclass(frozen=True)
class Load:
    """Requests that all arrive at once."""

    concurrency: int
    prompt_tokens: int | None  # of random prompts; None for the user's own
    new_tokens: int


@dataclass(frozen=True)
class Timing:
    first_token_ms: float  # the median over the requests, queueing included
    per_token_ms: float  # the same as step_ms; with drafts, the mean time for each token after a request's first
    tokens_per_second: float  # new tokens over the whole time, prefill included
    step_ms: float  # the median gap between the steps that give a request tokens
    drafted: float  # the share of the tokens that took no step of their own


@dataclass(frozen=True)
class Result:
    load: Load
    cold: Timing | None = None  # the first time that this process sees the load
    warm: Timing | None = None  # the run with the median throughput among the repeats
    skipped: str | None = None


@dataclass(frozen=True)
class Report:
    package: str
    device: str
    load_seconds: float
    peak_memory_bytes: int  # of the GPU for a CUDA package, and of the process otherwise
    results: tuple[Result, ...]


def read_prompts(file: Path) -> list[str]:
    fix = 'Write it as JSON: {"prompts": ["A text", "Another"]}.'
    try:
        values = read_object(file)
    except Refused as refusal:
        raise Refused(Problem(refusal.problems[0].cause, fix)) from None
    match values:
        case {"prompts": [*texts]} if texts and all(isinstance(text, str) and text for text in texts):
            return texts
    raise Refused(Problem(f"{file} holds no list of prompts.", fix))


def bench(
    packages: Sequence[Path], loads: Sequence[Load], repeats: int, draft: bool | Path = False, texts: Sequence[str] = ()
) -> list[Report]:
    for package in packages:
        read_config(package)  # a wrong path is refused before any time is spent
    return [_in_a_fresh_process(package, loads, repeats, draft, texts) for package in packages]


def _in_a_fresh_process(package: Path, *arguments: Any) -> Report:
    """So that no package inherits another's memory or warm caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent) as executor:
        try:
            return executor.submit(measure, package, *arguments).result()
        except BrokenProcessPool:
            raise MobiusError(Problem(f"The runtime crashed on {package}.", "Check the free memory.")) from None


def _end_with_parent() -> None:
    """Otherwise a killed `bench` would leave its worker holding the GPU."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def measure(
    package: Path, loads: Sequence[Load], repeats: int, draft: bool | Path = False, texts: Sequence[str] = ()
) -> Report:
    cuda = uses_cuda(read_config(package))
    idle = gpu_memory() if cuda else 0
    prompts = encode_prompts(package, texts) if texts else []
    start = time.perf_counter()
    engine, room = pool.load(package, draft, NO_PREFIX_CACHE if texts else {})
    loaded = time.perf_counter() - start
    random, results = np.random.default_rng(0), []
    for load in loads:
        if reason := _too_large(engine, room, load, load.prompt_tokens or max(map(len, prompts))):
            results.append(Result(load, skipped=reason))
            continue
        cold, *warm = (
            time_prompts(engine, prompts, load.concurrency, Sampling(load.new_tokens))
            if texts
            else _time(engine, load, random)
            for _ in range(1 + repeats)
        )
        results.append(Result(load, cold, sorted(warm, key=lambda timing: timing.tokens_per_second)[len(warm) // 2]))
    peak = gpu_memory() - idle if cuda else _process_peak()  # the runtime never gives GPU memory back
    return Report(str(package), "cuda" if cuda else "cpu", loaded, peak, tuple(results))


def encode_prompts(package: Path, texts: Sequence[str]) -> list[list[int]]:
    text = Text(package)
    return [text.encode_prompt([{"role": "user", "content": x}]) for x in texts]


def _time(engine: Engine, load: Load, random: np.random.Generator) -> Timing:
    """Greedy replies of exactly the length asked for, to random prompts that the prefix cache has never seen.

    A minimum length rules drafts out. Replies to such prompts loop, and would flatter drafts.
    """
    prompts = random.integers(engine.config["model"]["vocab_size"], size=(load.concurrency, load.prompt_tokens or 0))
    sampling = Sampling(load.new_tokens, load.new_tokens, temperature=0, repetition_penalty=1)
    return time_prompts(engine, prompts.tolist(), load.concurrency, sampling)


def time_prompts(engine: Engine, prompts: list[list[int]], concurrency: int, sampling: Sampling) -> Timing:
    """Serves them `concurrency` at a time. The last group is filled up from the start of the list."""
    times: dict[Request, list[float]] = defaultdict(list)
    seconds = 0.0
    for first in range(0, len(prompts), concurrency):
        start = time.perf_counter()
        for i in range(first, first + concurrency):
            engine.submit(prompts[i % len(prompts)], sampling)
        while engine.busy:
            events, now = engine.step(), time.perf_counter() - start
            for event in events:
                if event.token is not None:
                    times[event.request].append(now)
        seconds += now
    gaps = 1000 * np.concatenate([[], *(np.diff(stamps) for stamps in times.values())])
    if not gaps.size:
        raise Refused(Problem("No reply had two tokens to time.", "Use prompts that call for longer replies."))
    step, tokens = float(np.median(gaps[gaps > 0])), sum(map(len, times.values()))
    return Timing(
        first_token_ms=1000 * statistics.median(stamps[0] for stamps in times.values()),
        per_token_ms=step if gaps.all() else float(gaps.mean()),
        tokens_per_second=tokens / seconds,
        step_ms=step,
        drafted=int((gaps == 0).sum()) / tokens,
    )


def _too_large(engine: Engine, room: pool.Pool, load: Load, prompt_tokens: int) -> str | None:
    length = prompt_tokens + load.new_tokens
    if length > engine.max_length:
        return f"longer than {engine.max_length:,} tokens"
    if min(load.concurrency, room.slots) * room.blocks_for(length) > room.blocks:
        return "more than the cache holds"
    return None


def gpu_memory() -> int:
    """In use on all GPUs, by any process: inside a container, NVML cannot tell which process is ours."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:  # NVML's own error types come from the module that may be missing
        fix = "Install mobius with its cuda extra, on a machine with an NVIDIA GPU; or export with --ep cpu."
        raise MobiusError(Problem(f"A CUDA package cannot be measured here: {error}.", fix)) from None
    devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(device).used for device in devices)


def _process_peak() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
