"""One safetensors file: its header, and lazy reads of its tensors."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mobius.components.dtypes import Array, DType, bits
from mobius.components.errors import MobiusError, Problem, Refused
from mobius.components.tensors import TILE_BYTES, Weight, length, spans
from mobius.exporter.jsonfile import MAX_BYTES, over_limit, parse_object, refuse_lfs_pointer
from mobius.exporter.source import Source

DTYPES = {"BF16": DType.BF16, "F16": DType.F16, "F32": DType.F32}
_READABLE = DTYPES | {"F8_E4M3": DType.F8, "I32": DType.I32}  # these hold quantized codes
MAX_NAME = 255
_ITEM_SIZES = {name: dtype.itemsize for name, dtype in _READABLE.items()}
_AGAIN = "Download or save the file again."


class Shard:
    """A file that must stay as it was when its header was read, or the package would mix two models."""

    def __init__(self, source: Source, name: str) -> None:
        self.name, self._source, self.path = name, source, source.folder / name
        self._stamp = _stamp(self.path.stat()) if self.path.exists() else None  # a hub file may come later
        with source.peek(name) as file:
            first = file.read(64)
            refuse_lfs_pointer(first, name)
            self._size, count = file.seek(0, os.SEEK_END), int.from_bytes(first[:8], "little")
            if len(first) > 8 and first[8:9] != b"{":
                raise Refused(Problem(f"{name} is not a safetensors file.", _AGAIN))
            if count > MAX_BYTES:
                raise over_limit(f"The header of {name}", f"{MAX_BYTES >> 20} MiB")
            if self._size < 8 + count:
                raise Refused(Problem(f"{name} is truncated: it ends in its header, at byte {self._size:,}.", _AGAIN))
            file.seek(8)
            self.header = file.read(count)

    def entries(self) -> Iterator["Entry"]:
        """The tensors, which must cover the rest of the file exactly. Call it once: it lets the header go."""
        header, start = parse_object(self.header, f"The header of {self.name}"), 8 + len(self.header)
        del self.header
        header.pop("__metadata__", None)
        for name, info in header.items():
            if not (is_plain(name) and _well_formed(info)):
                cause = f"{self.name} gives tensor {name[:MAX_NAME]!r} an impossible name, type, shape or place."
                raise Refused(Problem(cause, _AGAIN))
        size, end = self._size, 0
        for name, info in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if info["data_offsets"][0] != end:
                cause = f"{self.name} is damaged: tensor {name} does not start where the last one ends."
                raise Refused(Problem(cause, _AGAIN))
            yield Entry(name, info["dtype"], tuple(info["shape"]), self, start + end)
            end = info["data_offsets"][1]
        if size != start + end:
            state = "truncated" if size < start + end else "damaged"
            raise Refused(Problem(f"{self.name} is {state}: it has {size:,} bytes instead of {start + end:,}.", _AGAIN))

    def read(self, start: int, shape: tuple[int, int], dtype: np.dtype[Any], columns: slice) -> Array:
        """Some columns of the matrix at `start`. Copying from the page cache takes less time than mapping it would."""
        values = np.empty((shape[0], length(columns)), dtype)
        with self.path.open("rb") as file:
            self._check(file)
            file.seek(start)
            if values.shape == shape:
                file.readinto(bits(values).data)
            else:
                for rows in spans(slice(0, shape[0]), TILE_BYTES // (shape[1] * dtype.itemsize)):
                    whole = bits(np.empty((length(rows), shape[1]), dtype))
                    file.readinto(whole.data)
                    bits(values)[rows] = whole[:, columns]
            self._check(file)  # a short read, too, means that the file has changed
        return values

    def _check(self, file: IO[bytes]) -> None:
        stamp = _stamp(os.fstat(file.fileno()))
        self._stamp = self._stamp or stamp
        if stamp != self._stamp:
            fix = "Wait until the checkpoint is saved or copied, then export again."
            raise MobiusError(Problem(f"{self.path} changed during the export.", fix))


class Entry(NamedTuple):
    """A tensor as a header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    shard: Shard
    offset: int

    @property
    def path(self) -> Path:
        return self.shard.path

    def weight(self) -> Weight:
        return Weight(self.name, self.shape, _READABLE[self.dtype], self._read)

    def _read(self, rows: slice, columns: slice) -> Array:
        dtype, width = _READABLE[self.dtype].numpy, self.shape[-1] if self.shape else 1
        start = self.offset + rows.start * width * dtype.itemsize
        return self.shard.read(start, (length(rows), width), dtype, columns)


def is_plain(name: str) -> bool:
    """Whether a name from a file can go into a message as it is."""
    return 0 < len(name) <= MAX_NAME and name.isprintable()


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _well_formed(info: Any) -> bool:
    try:
        dtype, shape, (start, end) = info["dtype"], info["shape"], info["data_offsets"]
        for number in (start, end, *shape):
            if type(number) is not int or not 0 <= number < 1 << 62:
                return False
    except (KeyError, TypeError, ValueError):
        return False
    if type(dtype) is not str or type(shape) is not list or len(shape) > 8:
        return False
    if dtype in _ITEM_SIZES:
        return bool(math.prod(shape) * _ITEM_SIZES[dtype] == end - start)
    return is_plain(dtype) and start <= end
