"""mobius beside GenAI's model builder: the same random checkpoint, paged, on one GPU in one run.

    python benchmarks/against_builder.py qwen3-0.6b /dev/shm/work [PACKAGE ...]

A PACKAGE is a name in EXPORTS, and the first is compared with the others. Needs the cuda and verify extras.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from mobius.exporter.cli.bench import describe
from mobius.exporter.runtime.bench import Load, bench

OURS = [sys.executable, "-c", "from mobius.exporter.cli import main; main()", "export", "checkpoint", "{out}"]
OURS += ["--features", "paged-attention", "--dtype", "f16"]
BUILDER = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", "checkpoint", "-o", "{out}", "-e", "cuda"]
PAGED = ["-c", "{out}-cache", "--extra_options", "use_paged_attention=true"]
TUNED = ["prune_lm_head=true", "enable_cuda_graph=true", "fuse_mlp_gate_up=true", "max_scheduled_tokens=8192"]
NO_MTP = ["exclude_mtp=true", "max_batch_size=8", "gpu_utilization_factor=0.3"]  # so that a 27B model starts
EXPORTS = {
    "mobius": OURS,
    "builder-default": [*BUILDER, "-p", "fp16", *PAGED],
    "builder-tuned": [*BUILDER, "-p", "fp16", *PAGED, *TUNED],
    # The builder cannot prune a model that has an MTP head. A plain step is compared without one on either side.
    "mobius-no-mtp": [*OURS, "--no-mtp"],
    "builder-default-no-mtp": [*BUILDER, "-p", "fp16", *PAGED, *NO_MTP],
    "builder-tuned-no-mtp": [*BUILDER, "-p", "fp16", *PAGED, *TUNED, *NO_MTP],
    **{f"mobius-{name}": [*OURS, "--quantize", name] for name in ("int4", "int8", "fp8")},
    **{f"mobius-kv-{name}": [*OURS, "--kv-cache", name] for name in ("int8", "fp8")},
    "mobius-decompressed": [*OURS, "--features", "decompressed-attention"],
    # At its default share of the GPU, the builder's int4 package of an 8B model does not start.
    "builder-int4-tuned": [
        *BUILDER,
        "-p",
        "int4",
        *PAGED,
        *TUNED,
        "gpu_utilization_factor=0.4",
        "enable_cuda_fpa_intb_gemm=true",
    ],
}
LOADS = [Load(1, 512, 128), Load(1, 4000, 24), Load(16, 512, 128), Load(128, 512, 128)]


def timed(command, out, code=0):
    """Seconds, CPU seconds and peak bytes of a command that writes `out`, and that must exit with `code`."""
    with (log := Path(f"{out}.log")).open("w") as file:
        start = time.perf_counter()
        process = subprocess.Popen([part.format(out=out) for part in command], stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if (found := os.waitstatus_to_exitcode(status)) != code:
        sys.exit(f"{' '.join(process.args)} exited with {found}:\n{log.read_text()[-2000:]}")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def export(name):
    seconds, _, peak = timed(EXPORTS[name], name)
    print(f"{name}: exported in {seconds:.2f} s, at {peak / 2**20:,.0f} MiB", flush=True)


def compare(names, loads=LOADS):
    ours, *peers = reports = bench(list(map(Path, names)), loads, repeats=1)
    print(describe(reports))
    for peer in peers:
        ratio = peer.results[0].warm.per_token_ms / ours.results[0].warm.per_token_ms
        print(f"The decode step at batch 1 is {ratio:.2f} times as fast as {peer.package}'s.")


def main(geometry, folder, *names):
    generator, names = Path(__file__).resolve().with_name("random_models.py"), names or list(EXPORTS)[:3]
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    subprocess.run([sys.executable, generator, geometry, "checkpoint"], check=True)
    for name in names:
        export(name)
    compare(names)


if __name__ == "__main__":
    main(*sys.argv[1:])
