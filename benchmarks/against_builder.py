"""mobius beside GenAI's model builder: the same random checkpoint, paged, in f16, on one GPU in one run.

    python benchmarks/against_builder.py qwen3-0.6b /dev/shm/work

Needs the cuda and verify extras.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from mobius.exporter.cli.bench import describe
from mobius.exporter.runtime.bench import Load, bench

TUNED = ["prune_lm_head=true", "enable_cuda_graph=true", "fuse_mlp_gate_up=true", "max_scheduled_tokens=8192"]
LOADS = [Load(1, 512, 128), Load(16, 512, 128), Load(128, 512, 128)]


def commands(checkpoint):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-p", "fp16", "-e", "cuda"]
    paged = ["-c", "cache", "--extra_options", "use_paged_attention=true"]
    ours = [sys.executable, "-c", "from mobius.exporter.cli import main; main()", "export", checkpoint]
    return {
        "mobius": [*ours, "mobius", "--features", "paged-attention", "--dtype", "f16"],
        "builder-default": [*builder, "-o", "builder-default", *paged],
        "builder-tuned": [*builder, "-o", "builder-tuned", *paged, *TUNED],
    }


def main(geometry, folder):
    generator = Path(__file__).resolve().with_name("random_models.py")
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    subprocess.run([sys.executable, generator, geometry, "checkpoint"], check=True)
    exports = commands("checkpoint")
    for name, command in exports.items():
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"The {name} export failed.")
        print(f"{name}: exported in {time.perf_counter() - start:.2f} s, at {usage.ru_maxrss / 1024:,.0f} MiB")
    ours, *peers = reports = bench(list(map(Path, exports)), LOADS, repeats=1)
    print(describe(reports))
    for peer in peers:
        ratio = peer.results[0].warm.per_token_ms / ours.results[0].warm.per_token_ms
        print(f"The decode step at batch 1 is {ratio:.2f} times as fast as {peer.package}'s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
