"""mobius beside GenAI's model builder: the same random checkpoint, paged, on one GPU in one run.

    python benchmarks/against_builder.py qwen3-0.6b /dev/shm/work [PACKAGE ...]

A PACKAGE is a name in EXPORTS, and the first is compared with the others. Needs the cuda and verify extras.
"""

import os
import subprocess
import sys
from pathlib import Path

from commands import builder, export, timed

from mobius.exporter.cli.bench import describe
from mobius.exporter.runtime.bench import Load, bench

OURS = export("checkpoint", "--dtype", "f16")
TUNED = ["prune_lm_head=true", "enable_cuda_graph=true", "fuse_mlp_gate_up=true", "max_scheduled_tokens=8192"]
NO_MTP = ["exclude_mtp=true", "max_batch_size=8", "gpu_utilization_factor=0.3"]  # so that a 27B model starts


def peer(precision, *extra_options):
    return builder("checkpoint", "cuda", precision, "use_paged_attention=true", *extra_options)


EXPORTS = {
    "mobius": OURS,
    "builder-default": peer("fp16"),
    "builder-tuned": peer("fp16", *TUNED),
    "builder-tuned-small-pool": peer("fp16", *TUNED, "gpu_utilization_factor=0.35"),
    # The builder cannot prune a model that has an MTP head. A plain step is compared without one on either side.
    "mobius-no-mtp": [*OURS, "--no-mtp"],
    "builder-default-no-mtp": peer("fp16", *NO_MTP),
    "builder-tuned-no-mtp": peer("fp16", *TUNED, *NO_MTP),
    **{f"mobius-{name}": [*OURS, "--quantize", name] for name in ("int4", "int8", "fp8")},
    **{f"mobius-kv-{name}": [*OURS, "--kv-cache", name] for name in ("int8", "fp8")},
    "mobius-decompressed": [*OURS, "--features", "decompressed-attention"],
    # At its default share of the GPU, the builder's int4 package of an 8B model does not start.
    "builder-int4-tuned": peer("int4", *TUNED, "gpu_utilization_factor=0.4", "enable_cuda_fpa_intb_gemm=true"),
}
LOADS = [Load(1, 512, 128), Load(1, 4000, 24), Load(16, 512, 128), Load(128, 512, 128)]


def compare(names):
    ours, *others = reports = bench(list(map(Path, names)), LOADS, repeats=3)
    print(describe(reports))
    for other in others:
        ratio = other.results[0].warm.per_token_ms / ours.results[0].warm.per_token_ms
        print(f"The decode step at batch 1 is {ratio:.2f} times as fast as {other.package}'s.")


def main(geometry, folder, *names):
    generator, names = Path(__file__).resolve().with_name("random_models.py"), names or list(EXPORTS)[:3]
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    subprocess.run([sys.executable, generator, geometry, "checkpoint"], check=True)
    for name in names:
        seconds, _, peak = timed(EXPORTS[name], name)
        print(f"{name}: exported in {seconds:.2f} s, at {peak / 2**20:,.0f} MiB", flush=True)
    compare(names)


if __name__ == "__main__":
    main(*sys.argv[1:])
