"""mobius beside GenAI's model builder on a CPU, in f32: the dynamic export, the paged one, and the builder's.

    python benchmarks/on_cpu.py CHECKPOINT_FOLDER WORK_FOLDER

All three get the same threads. Needs the cpu and verify extras, and an idle machine.
"""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import mobius
from mobius.exporter.runtime.bench import Load, bench

ONE, MANY = Load(1, 128, 64), Load(16, 128, 64)
LOADS = [ONE, MANY]
TURNS = 5
RATIOS = [
    (("dynamic", ONE), ("builder", ONE)),
    (("paged", ONE), ("dynamic", ONE)),
    (("paged", MANY), ("dynamic", ONE)),
    (("paged", MANY), ("dynamic", MANY)),
]


def main(checkpoint, folder):
    packages = {name: Path(folder, name) for name in ("dynamic", "paged", "builder")}
    for name, features in (("dynamic", []), ("paged", ["paged-attention"])):
        mobius.export(checkpoint, packages[name], features=features, ep="cpu", dtype="f32")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", "fp32", "-i", checkpoint]
    with Path(folder, "builder.log").open("w") as log:
        paths = ["-o", packages["builder"], "-c", Path(folder, "builder-cache")]
        subprocess.run([*builder, *paths], stdout=log, stderr=log, check=True)
    # The packages take turns, since a CPU's speed drifts over minutes.
    runs = defaultdict(list)
    for report in bench(list(packages.values()) * TURNS, LOADS, repeats=1):
        for result in report.results:
            runs[Path(report.package).name, result.load].append(result.warm)
    warm = {key: sorted(timings, key=lambda x: x.tokens_per_second)[TURNS // 2] for key, timings in runs.items()}
    for (name, load), timing in warm.items():
        print(f"{name}, {load}: {timing.tokens_per_second:.1f} tokens/s, {timing.step_ms:.1f} ms a step")
    for ours, other in RATIOS:
        names = " over ".join(f"{name} ({load.concurrency} at once)" for name, load in (ours, other))
        print(f"Tokens/s, {names}: {warm[ours].tokens_per_second / warm[other].tokens_per_second:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
