"""The `mobius` command in a process of its own, with faults planted in it. Nothing here imports torch."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc, signals or capabilities")


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str


class Job:
    """Forked from a server that has loaded the slow modules. Each of `faults` runs in it before the command."""

    def __init__(self, *arguments, faults=(), env=None):
        context = multiprocessing.get_context("forkserver")
        slow = ["exporter.cli", "exporter.pipeline", "exporter.writer", "components.graph"]
        context.set_forkserver_preload(["pytest", "filelock", *(f"mobius.{name}" for name in slow)])
        self._folder = tempfile.TemporaryDirectory()
        self.process = context.Process(
            target=_main, args=(list(map(str, arguments)), faults, env or {}, self._folder.name), daemon=True
        )
        self.process.start()

    def wait(self):
        self.process.join(120)
        if self.process.is_alive():
            self.process.kill()
            pytest.fail("the command hangs")
        with self._folder as folder:
            result = Result(self.process.exitcode, *(Path(folder, str(fd)).read_text() for fd in (1, 2)))
        assert "Traceback" not in result.stderr, result.stderr
        return result


def command(*arguments, **options):
    return Job(*arguments, **options).wait()


def _main(arguments, faults, env, folder):
    import signal

    from mobius.exporter.cli import main

    for fd in (1, 2):
        os.dup2(os.open(Path(folder, str(fd)), os.O_WRONLY | os.O_CREAT), fd)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    os.environ.update(env)
    try:
        for fault in faults:
            fault()
        main(arguments)
    except Exception:
        traceback.print_exc()
        sys.exit(70)


_MEASURE = """
import json, re, sys
from mobius.exporter.cli import main
try:
    main(sys.argv[1:])
except SystemExit as stop:
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
    print(json.dumps({"code": stop.code, "peak_mb": peak, "modules": list(sys.modules)}))
"""


def measured(*arguments, **env):
    """The command in a fresh interpreter: its exit code, error output, peak memory and imported modules."""
    line = [sys.executable, "-c", _MEASURE, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, env={**os.environ, **env})
    assert done.returncode == 0, done.stderr
    return {**json.loads(done.stdout.splitlines()[-1]), "stderr": done.stderr}


# Faults


def at(point, action):
    """Run `action` once, at a named point of an export."""
    import fcntl
    import shutil

    from mobius.exporter import publish, writer

    def moves(to):
        return lambda _, target: Path(target).name == to

    owner, name, before, applies = {
        "before locking": (fcntl, "flock", True, lambda fd, _: Path(f"/proc/self/fd/{fd}").readlink().name == "lock"),
        "locked": (shutil, "disk_usage", True, None),
        "writing weights": (writer._Block, "write", False, None),
        "writing small files": (Path, "write_bytes", False, None),
        "before the swap": (publish, "_exchange", True, None),
        "after the swap": (publish, "_exchange", False, None),
        "old moved aside": (os, "rename", False, moves("old")),
        "new moved in": (os, "rename", False, moves("out")),
        "deleting the old": (os, "unlink", False, lambda path: Path(path).name == "model.onnx"),
    }[point]
    original, pending = getattr(owner, name), [action]

    def wrapper(*arguments, **options):
        due = (applies is None or applies(*arguments)) and pending and pending.pop()
        if due and before:
            due()
        result = original(*arguments, **options)
        if due and not before:
            due()
        return result

    setattr(owner, name, wrapper)


def send(number):
    os.kill(os.getpid(), number)
    time.sleep(0.1)  # for the main thread to take it


def pause(connection):
    """Tell the test that this point is reached, and wait for its word."""
    connection.send("here")
    connection.recv()


def no_exchange():
    from mobius.exporter import publish

    publish._exchange = lambda first, second: False


def limit_file_size(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def obey_permissions():
    """Give up root's capabilities, so that file modes apply to this process as to any user's."""
    import ctypes

    version_3 = 0x20080522
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()) == 0


def terminal():
    sys.stderr = _Terminal(sys.stderr)


class _Terminal:
    def __init__(self, stream):
        self._stream = stream

    def isatty(self):
        return True

    def __getattr__(self, name):
        return getattr(self._stream, name)


def use_hub(url):
    """The hub's client reads its settings on import, so make sure that it got the test's. Its retries do not wait."""
    from huggingface_hub import constants

    assert (url, os.environ["HF_HUB_CACHE"]) == (constants.ENDPOINT, constants.HF_HUB_CACHE)
    time.sleep = lambda seconds: None
