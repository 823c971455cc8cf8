"""mobius's packages on a CPU, in each format, beside the dynamic f32 one of GenAI's model builder.

    python benchmarks/on_cpu.py CHECKPOINT_FOLDER WORK_FOLDER

All get the same threads. Needs the cpu and verify extras, and an idle machine.
"""

import statistics
import sys
import timeit
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
from commands import builder, timed

import mobius
from mobius.exporter.cli.common import table
from mobius.exporter.runtime.bench import Load, bench
from mobius.exporter.writer import DATA

PAGED = {"features": ["paged-attention"]}
EXPORTS = {
    "dynamic": {},
    "paged": PAGED,
    "paged-f16": {**PAGED, "dtype": "f16"},
    "paged-int8-cache": {**PAGED, "kv_cache": "int8"},
    "paged-int8": {**PAGED, "quantize": "int8"},
    "paged-int4": {**PAGED, "quantize": "int4"},
}
LOADS = [Load(1, 128, 64), Load(16, 128, 64), Load(1, 4000, 16)]
TURNS = 3


def export(checkpoint, folder):
    for name, options in EXPORTS.items():
        mobius.export(checkpoint, folder / name, ep="cpu", **options)
    timed(builder(checkpoint, "cpu", "fp32"), folder / "builder")


def read_ms(size):
    """The time that all cores take to read so many bytes: the floor of a step."""
    cores = joblib.cpu_count(only_physical_cores=True)
    parts = np.ones((cores, size // cores // 4), np.uint32)
    with ThreadPoolExecutor(cores) as threads:
        return 1000 * statistics.median(timeit.repeat(lambda: list(threads.map(np.max, parts)), number=1, repeat=50))


def figures(report):
    one, many, long = (result.warm for result in report.results)
    return {
        "1 request, tokens/s": one.tokens_per_second,
        "Step, ms": one.step_ms,
        "16 requests, tokens/s": many.tokens_per_second,
        "First token of 4,000, s": long.first_token_ms / 1000,
        "Step after them, ms": long.step_ms,
    }


def main(checkpoint, folder):
    export(checkpoint, folder)
    runs, floors = defaultdict(list), []
    for _ in range(TURNS):  # the packages take turns, since a CPU's speed drifts over minutes
        floors.append(read_ms((folder / "dynamic" / DATA).stat().st_size))
        for report in bench([folder / name for name in ("builder", *EXPORTS)], LOADS, repeats=1):
            runs[Path(report.package).name].append(figures(report))
    columns = list(runs["builder"][0])
    rows = [
        [name, *(f"{statistics.median(x[key] for x in turns):.1f}" for key in columns)] for name, turns in runs.items()
    ]
    print(table([["Package", *columns], *rows]))
    print(f"Reading the f32 weights once takes {statistics.median(floors):.1f} ms.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
