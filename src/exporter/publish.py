"""OUT changes in one step, from the earlier export to the new one, or not at all.

The work happens in a hidden folder beside OUT, which holds a lock, the new package and, briefly, the old one.
"""

import ctypes
import hashlib
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mobius.components.errors import MobiusError, Problem, Refused, refuse_any
from mobius.exporter import manifest

_FILE_MANAGER_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_ELSEWHERE = "Choose a new or empty folder."


def destination_problems(out: Path, source: Path) -> Iterator[Problem]:
    """Why replacing `out` as a whole could fail or lose something. Both paths are resolved."""
    if out.is_relative_to(source) or source.is_relative_to(out):
        yield Problem(f"{out} overlaps the checkpoint in {source}.", "Choose a folder outside it.")
    elif os.path.ismount(out) or out == Path.cwd():
        yield Problem(f"{out} is a mount point or the current folder, and cannot be replaced.", "Name a folder in it.")
    else:
        parent = next(folder for folder in out.parents if os.path.lexists(folder))
        for folder in filter(os.path.lexists, (parent, out)):
            if not folder.is_dir():
                yield Problem(f"{folder} is not a folder.", _ELSEWHERE)
            elif not os.access(folder, os.W_OK | os.X_OK):
                yield Problem(f"You may not write in {folder}.", "Change its permissions, or choose another place.")
        if out.is_dir() and (foreign := _foreign_files(out)):
            listed = ", ".join(map(repr, foreign[:5])) + (", ..." if len(foreign) > 5 else "")
            cause = f"{out} holds files that no readable {manifest.FILE} lists as an export's: {listed}."
            yield Problem(cause, "Move them away, or choose a new or empty folder.")


def _foreign_files(out: Path) -> list[str]:
    ours = set(_FILE_MANAGER_LITTER)
    with suppress(Refused):
        ours.update(map(str, manifest.read_manifest(out)["files"]))
    return sorted(path.name for path in out.iterdir() if path.name not in ours or path.is_dir())


@contextmanager
def staged(out: Path, source: Path, size: int) -> Iterator[Path]:
    """An empty folder that becomes `out` if the block ends without an error."""
    with _unwinding_on_sigterm(), _workspace(out) as work:
        free = shutil.disk_usage(work).free
        if size > free:
            cause = f"The package needs {size / 1e6:,.0f} MB, and {out.parent} has {free / 1e6:,.0f} MB free."
            raise Refused(Problem(cause, "Free some space, or export to another disk."))
        new = work / "new"
        new.mkdir()
        if out.is_dir():
            _copy_access(out, new)
        yield new
        if (out / manifest.FILE).exists():
            _flush(new)
        refuse_any(destination_problems(out, source))  # something may have been put there meanwhile
        if not _exchange(out, new):
            if out.exists():
                out.rename(work / "old")
            new.rename(out)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let `kill`, `timeout` and `docker stop` clean up as Ctrl-C does, unless the program has a handler of its own."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        yield


@contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    from filelock import FileLock, Timeout

    name = os.fsencode(out.name)
    work = out.with_name(f".{out.name if len(name) <= 128 else hashlib.sha256(name).hexdigest()}.mobius")
    if work.is_symlink() or work.is_file():
        raise Refused(Problem(f"{work} is in the way of the export's staging folder.", "Move it away."))
    with ExitStack() as stack:  # unwinds from the bottom up
        for folder in [*(folder for folder in reversed(out.parents) if not folder.exists()), work]:
            stack.callback(_remove, folder)
        work.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(work / "lock", blocking=False))
        except (Timeout, FileNotFoundError):  # the second, if another export has just removed the folder
            fix = "Wait for it, or use another folder."
            raise MobiusError(Problem(f"Another export is writing {out}.", fix)) from None
        stack.callback(_remove, work / "lock")  # while it is held: filelock does not take a file that is unlinked
        for _ in range(2):  # deleting takes a while, and Ctrl-C may land in it
            stack.callback(_clear, work, out)
        _clear(work, out)
        yield work


def _remove(path: Path) -> None:
    """A file, or a folder if it is empty."""
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def _clear(work: Path, out: Path) -> None:
    """Remove what an export left, after putting back an earlier one that it had moved aside and not replaced."""
    old, new = work / "old", work / "new"
    if old.exists() and (out / manifest.FILE).exists():
        shutil.rmtree(new, ignore_errors=True)
        old.rename(new)  # never deleted as "old", or half of it could be put back
    elif old.exists():
        _remove(out)  # a script may have made it again, empty
        old.rename(out)
    shutil.rmtree(new, ignore_errors=True)


def _copy_access(out: Path, new: Path) -> None:
    """A folder that was private, or shared with a group, stays so."""
    with suppress(OSError, AttributeError):  # some file systems, and Windows, have no owners
        os.chown(new, -1, out.stat().st_gid)
    with suppress(OSError):
        shutil.copystat(out, new)


def _flush(folder: Path) -> None:
    """The earlier export is about to go, so a power cut must not take the new one too."""
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if both exist and the system and the file system can."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    at_fdcwd, rename_exchange = -100, 2
    return bool(libc.renameat2(at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange) == 0)
