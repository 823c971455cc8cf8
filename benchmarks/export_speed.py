"""How long mobius takes to export and to start, beside GenAI's model builder and `cp`. Needs the test extra, no GPU.

    python benchmarks/export_speed.py qwen3-0.6b /dev/shm/work [--tokenizer FOLDER] [--formats bf16 ...] [--runs 3]
        [--peer-runs 3] [--no-limits]

The folder needs room for twice the checkpoint, and for 10 GB. What is made in it is removed.
"""

import argparse
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from against_builder import EXPORTS, peer
from commands import MOBIUS, export, timed

PAIRS = {
    "bf16": (export("checkpoint"), peer("bf16")),
    "f16": (EXPORTS["mobius"], EXPORTS["builder-default"]),
    "int4": (EXPORTS["mobius-int4"], EXPORTS["builder-int4-tuned"]),
}


def make_checkpoints(geometry, tokenizer, limits):
    """In a process of its own, because a command's peak memory starts at its parent's."""
    from random_models import GEOMETRIES, hollow_checkpoint, write_random_checkpoint
    from transformers import AutoTokenizer

    folders = [write_random_checkpoint(Path("checkpoint"), GEOMETRIES[geometry])]
    if limits:
        folders += [
            hollow_checkpoint(Path("72b"), GEOMETRIES["qwen2.5-72b"]),
            hollow_checkpoint(Path("deep"), GEOMETRIES["qwen3-0.6b"] | {"num_hidden_layers": 280}),
        ]
    for folder in folders if tokenizer else ():
        (folder / "chat_template.jinja").unlink()
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def measure(name, command, runs, code=0):
    """Prints a row, and returns the median of the seconds."""
    results = []
    for _ in range(runs):
        results.append(timed(command, "out", code))
        shutil.rmtree("out", ignore_errors=True)
    seconds, cpu, peak = map(median, zip(*results, strict=True))
    print(f"{name:48}{seconds:7.2f} s{cpu:8.2f} s of CPU{peak / 1e6:8,.0f} MB", flush=True)
    return seconds


def compare(formats, runs, peer_runs):
    start_up = measure("Start-up: a dry run", export("checkpoint", "--dry-run"), runs)
    copy = measure("cp", ["cp", "-r", "checkpoint", "{out}"], runs)
    for name in formats:
        ours, theirs = PAIRS[name]
        seconds = measure(f"mobius, {name}", ours, runs)
        print(f"  past start-up, {(seconds - start_up) / copy:.2f} times as long as cp")
        if peer_runs:
            print(f"  {measure(f'Builder, {name}', theirs, peer_runs) / seconds:.1f} times as long as mobius")


def measure_limits(runs):
    """What does not depend on the geometry."""
    measure("--help", [*MOBIUS, "--help"], runs)
    measure("A refusal from the config", export("72b", "--dtype", "f32"), runs, code=2)
    measure("A dry run of Qwen2.5-72B", export("72b", "--dry-run"), runs)
    for options in (["--dtype", "f16"], ["--dtype", "f16", "--quantize", "int4"]):
        measure(f"Qwen3-0.6B, ten times the layers, zeros, {options[-1]}", export("deep", *options), 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("geometry", help="a name in random_models.GEOMETRIES")
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("--tokenizer", type=os.path.abspath, help="a real one, in place of one of 259 tokens")
    parser.add_argument("--formats", nargs="+", choices=PAIRS, default=PAIRS)
    parser.add_argument("--no-limits", dest="limits", action="store_false", help="time only this geometry")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-runs", type=int, default=3, help="0 leaves the builder out")
    given = parser.parse_args()
    Path(given.folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given.folder) as work:
        os.chdir(work)
        with ProcessPoolExecutor(1) as child:
            child.submit(make_checkpoints, given.geometry, given.tokenizer, given.limits).result()
        compare(given.formats, given.runs, given.peer_runs)
        shutil.rmtree("checkpoint")
        if given.limits:
            measure_limits(given.runs)
