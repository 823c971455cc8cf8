"""The command lines that the benchmarks run, and their timing. `{out}` stands for the folder that one writes."""

import os
import subprocess
import sys
import time
from pathlib import Path

MOBIUS = [sys.executable, "-c", "from mobius.exporter.cli import main; main()"]


def export(checkpoint, *options):
    return [*MOBIUS, "export", checkpoint, "{out}", "--features", "paged-attention", *options]


def builder(checkpoint, ep, precision, *extra_options):
    """GenAI's model builder."""
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", ep, "-p", precision]
    command += ["-i", checkpoint, "-o", "{out}", "-c", "{out}-cache"]
    return [*command, "--extra_options", *extra_options] if extra_options else command


def timed(command, out, code=0):
    """Seconds, CPU seconds and peak bytes of a command that writes `out`, and that must exit with `code`."""
    arguments = [str(part).replace("{out}", str(out)) for part in command]
    with (log := Path(f"{out}.log")).open("w") as file:
        start = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if (found := os.waitstatus_to_exitcode(status)) != code:
        sys.exit(f"{' '.join(arguments)} exited with {found}:\n{log.read_text()[-2000:]}")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
