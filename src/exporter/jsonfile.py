"""JSON files, read within stated limits and written the same way everywhere."""

import json
from pathlib import Path
from typing import Any

from mobius.components.errors import Problem, Refused

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
LFS_POINTER = b"version https://git-lfs"


def read_object(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise Refused(
            Problem(f"{path} is over the limit of {max_bytes >> 20} MiB.", "Check that it is the right file.")
        )
    return parse_object(data, str(path))


def parse_object(data: bytes, name: str) -> dict[str, Any]:
    refuse_lfs_pointer(data, name)
    fix = "Correct the file, or download it again."
    too_deep = Refused(Problem(f"{name} nests deeper than the limit of {MAX_DEPTH} levels.", fix))
    try:
        value = json.loads(data)
    except json.JSONDecodeError as error:
        raise Refused(Problem(f"{name}, line {error.lineno}, column {error.colno}: {error.msg}.", fix)) from None
    except ValueError as error:
        raise Refused(Problem(f"{name} is not JSON text: {error}.", fix)) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise Refused(Problem(f"{name} does not hold a JSON object.", fix))
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (x for item in level for x in (item.values() if isinstance(item, dict) else item))
        level = [x for x in children if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return value


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(LFS_POINTER):
        fix = "Run `git lfs pull` in that repository, or pass the model's Hugging Face id."
        raise Refused(Problem(f"{name} is a Git LFS pointer, not the file itself.", fix))


def encode(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
