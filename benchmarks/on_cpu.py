"""mobius beside GenAI's model builder on a CPU, in f32: the dynamic export, the paged one, and the builder's.

    python benchmarks/on_cpu.py CHECKPOINT_FOLDER WORK_FOLDER

All three get the same threads. Needs the cpu and verify extras, and an idle machine.
"""

import subprocess
import sys
from pathlib import Path

import mobius
from mobius.exporter.cli.bench import describe
from mobius.exporter.runtime.bench import Load, bench

ONE, MANY = Load(1, 128, 64), Load(16, 128, 64)
LOADS = [ONE, MANY, Load(1, 2048, 64)]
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
    reports = bench(list(packages.values()), LOADS, repeats=3)
    print(describe(reports), end="\n\n")
    warm = {(Path(report.package).name, x.load): x.warm for report in reports for x in report.results}
    for ours, other in RATIOS:
        names = " over ".join(f"{name} ({load.concurrency} at once)" for name, load in (ours, other))
        line = f"Tokens/s, {names}: {warm[ours].tokens_per_second / warm[other].tokens_per_second:.2f}x"
        if other[1] is ONE:  # a dynamic package serves many requests a few at a time, so its step says too little
            line += f"; decoding alone, {ours[1].concurrency * warm[other].per_token_ms / warm[ours].per_token_ms:.2f}x"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
