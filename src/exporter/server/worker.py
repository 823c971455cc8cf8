"""The Engine's process. It reads jobs from standard input, and writes one line of JSON for each step.

With a process of its own, a step never waits for the GIL that HTTP holds, and a crash leaves /health to report it.
"""

import json
import os
import signal
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TextIO

from mobius.components.errors import MobiusError, Problem, Refused
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.pool import load
from mobius.exporter.runtime.settings import paged_settings, uses_cuda
from mobius.exporter.server import warmup
from mobius.exporter.server.scheduler import Job, Scheduler


def main(package: Path, draft: bool | Path) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # these may reach the whole process group while the server drains
    out = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the runtime prints must stay out of the pipe
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=[inbox], daemon=True).start()
    try:
        _work(package, draft, inbox, out)
    except MobiusError as error:
        out.write(json.dumps({"failure": asdict(error.problems[0]), "refused": isinstance(error, Refused)}) + "\n")
    except Exception as error:  # its message could quote a prompt
        problem = Problem(f"The Engine raised {type(error).__name__}.", "Check the runtime's messages above.")
        out.write(json.dumps({"failure": asdict(problem)}) + "\n")
    finally:
        os._exit(1)  # a normal exit would wait for the thread that reads


def _listen(inbox: SimpleQueue[Any]) -> None:
    try:
        for line in sys.stdin:
            inbox.put(json.loads(line))
    finally:
        os._exit(0)  # the server has gone


def _work(package: Path, draft: bool | Path, inbox: SimpleQueue[Any], out: TextIO) -> None:
    engine, pool = load(package, draft)
    cuda = uses_cuda(engine.config) and paged_settings(engine.config)
    warmup.warm_up(engine, warmup.shapes(pool, engine.max_length) if cuda else [])
    if cuda:
        warmup.warm_prefill(engine)
    out.write(json.dumps({"max_length": engine.max_length, **asdict(pool)}) + "\n")
    scheduler = Scheduler(engine, pool)
    while True:
        idle = not (scheduler.running or scheduler.waiting)
        for _ in range(max(inbox.qsize(), idle)):
            match inbox.get():
                case [job_id]:
                    scheduler.cancel(job_id)
                case [job_id, prompt, sampling, open_ended]:
                    scheduler.waiting.append(Job(job_id, prompt, Sampling(**sampling), open_ended))
        out.write(json.dumps(scheduler.step()) + "\n")


if __name__ == "__main__":
    wanted = json.loads(sys.argv[2])
    main(Path(sys.argv[1]), Path(wanted) if isinstance(wanted, str) else wanted)
