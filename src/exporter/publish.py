"""OUT changes in one step, from the earlier export to the new one, or not at all.

The work happens in a hidden folder beside OUT, which holds a lock, the new package and, briefly, the old one.
"""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mobius.components.errors import MobiusError, Problem, Refused, refuse_any
from mobius.exporter.manifest import read_manifest

_FILE_MANAGER_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def destination_problems(out: Path, source: Path) -> Iterator[Problem]:
    """Why replacing `out` as a whole could lose something. Both paths are resolved."""
    elsewhere = "Choose a new or empty folder."
    if out.is_relative_to(source) or source.is_relative_to(out):
        yield Problem(f"{out} overlaps the checkpoint in {source}.", "Choose a folder outside it.")
    elif out.exists() and not out.is_dir():
        yield Problem(f"{out} is a file.", elsewhere)
    elif os.path.ismount(out) or out == Path.cwd():
        yield Problem(
            f"{out} is a mount point or the current folder, so it cannot be replaced.", "Name a folder in it."
        )
    elif out.exists():
        ours = set(_FILE_MANAGER_LITTER)
        with suppress(Refused):
            ours.update(map(str, read_manifest(out)["files"]))
        if foreign := sorted(path.name for path in out.iterdir() if path.name not in ours or path.is_dir()):
            listed = ", ".join(foreign[:5]) + (", ..." if len(foreign) > 5 else "")
            yield Problem(f"{out} holds files that mobius did not write: {listed}.", f"Move them away. Or: {elsewhere}")


@contextmanager
def staged(out: Path, source: Path, size: int) -> Iterator[Path]:
    """An empty folder that becomes `out` if the block ends without an error."""
    with _workspace(out) as work:
        free = shutil.disk_usage(work).free
        if size > free:
            cause = f"The package needs {size / 1e6:,.0f} MB, and {out.parent} has {free / 1e6:,.0f} MB free."
            raise Refused(Problem(cause, "Free some space, or export to another disk."))
        new = work / "new"
        new.mkdir()
        yield new
        refuse_any(destination_problems(out, source))  # something may have been put there meanwhile
        if out.exists():
            _flush(new)
            _replace(out, new, work / "old")
        else:
            new.rename(out)


@contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    from filelock import FileLock, Timeout

    work = out.with_name(f".{out.name}.mobius")
    made = [folder for folder in out.parents if not folder.exists()]
    lock = FileLock(work / "lock", blocking=False)
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise MobiusError(Problem(f"Another export is writing {out}.", "Wait for it, or use another folder.")) from None
    try:
        _clear(work, out)
        yield work
    finally:
        _clear(work, out)
        (work / "lock").unlink(missing_ok=True)
        lock.release()
        for folder in (work, *made):
            with suppress(OSError):
                folder.rmdir()


def _clear(work: Path, out: Path) -> None:
    """Remove what an export left, after putting back an earlier one that it had moved aside."""
    if (work / "old").exists() and not out.exists():
        (work / "old").rename(out)
    for name in ("old", "new"):
        shutil.rmtree(work / name, ignore_errors=True)


def _flush(folder: Path) -> None:
    """The earlier export is about to go, so a power cut must not take the new one too."""
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file)


def _replace(out: Path, new: Path, old: Path) -> None:
    if not _exchange(out, new):
        out.rename(old)
        new.rename(out)
        old.rename(new)  # a half-deleted "old" must never be put back


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    at_fdcwd, rename_exchange = -100, 2
    return bool(libc.renameat2(at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange) == 0)
