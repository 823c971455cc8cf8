"""JSON files, read within stated limits and written the same way everywhere."""

import json
from pathlib import Path
from typing import Any

from mobius.components.errors import Problem, Refused

MAX_BYTES = 27 << 20  # the index of a model with 300,000 tensors has 26 MiB
MAX_DEPTH = 32
BYTES_PER_ITEM = 32  # a parsed key or value takes up to 140 bytes of memory, so their number has a limit too
LFS_POINTER = b"version https://git-lfs"
_CORRECT = "Correct the file, or download it again."


def read_object(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    with path.open("rb") as file:
        return parse_object(file.read(max_bytes + 1), str(path), max_bytes)


def parse_object(data: bytes, name: str, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    refuse_lfs_pointer(data, name)
    if len(data) > max_bytes:
        raise over_limit(name, f"{max_bytes >> 20} MiB")
    if sum(map(data.count, b"[{,:")) > max_bytes // BYTES_PER_ITEM:
        raise over_limit(name, f"{max_bytes // BYTES_PER_ITEM:,} keys and values")
    too_deep = over_limit(name, f"{MAX_DEPTH} levels of nesting")
    try:
        value = json.loads(data)  # takes UTF-8, UTF-16 and UTF-32, with or without a BOM
    except json.JSONDecodeError as error:
        raise Refused(Problem(f"{name}, line {error.lineno}, column {error.colno}: {error.msg}.", _CORRECT)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refused(Problem(f"{name}, line {line}: the text is not UTF-8.", "Save the file as UTF-8.")) from None
    except ValueError:
        raise Refused(Problem(f"{name} holds a number with thousands of digits.", _CORRECT)) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise Refused(Problem(f"{name} does not hold a JSON object.", _CORRECT))
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [x for y in level for x in (y.values() if type(y) is dict else y) if type(x) is dict or type(x) is list]
    if level:
        raise too_deep
    return value


def over_limit(what: str, limit: str) -> Refused:
    fix = "No model for one GPU is that large. Check where the checkpoint came from, and download it again."
    return Refused(Problem(f"{what} is over the limit of {limit}.", fix))


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(LFS_POINTER):
        fix = "Run `git lfs pull` in that repository, or pass the model's Hugging Face id."
        raise Refused(Problem(f"{name} is a Git LFS pointer, not the file itself.", fix))


def encode(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
