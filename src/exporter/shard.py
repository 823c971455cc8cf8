"""One safetensors file: its header, and lazy reads of its tensors."""

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mobius.components.dtypes import Array, DType
from mobius.components.errors import Problem, Refused
from mobius.components.tensors import Weight
from mobius.exporter.jsonfile import MAX_BYTES, parse_object, refuse_lfs_pointer
from mobius.exporter.source import Source

DTYPES = {"BF16": DType.BF16, "F16": DType.F16, "F32": DType.F32}
_AGAIN = "Download or save the file again."


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor as a header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    def weight(self) -> Weight:
        return Weight(self.name, self.shape, DTYPES[self.dtype], self._read)

    def _read(self, rows: slice, columns: slice) -> Array:
        """Map just these rows. The mapping, and its share of our memory, ends with the array."""
        dtype, width, count = DTYPES[self.dtype].numpy, self.shape[-1], rows.stop - rows.start
        start = self.offset + rows.start * width * dtype.itemsize
        lead = start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb", buffering=0) as file:
            size = lead + count * width * dtype.itemsize
            window = mmap.mmap(file.fileno(), size, offset=start - lead, access=mmap.ACCESS_READ)
        return np.ndarray((count, width), dtype, window, lead)[:, columns]


def read_header(source: Source, shard: str) -> dict[str, Entry]:
    with source.peek(shard) as file:
        start = file.read(64)
        refuse_lfs_pointer(start, shard)
        size, length = file.seek(0, os.SEEK_END), int.from_bytes(start[:8], "little")
        if len(start) > 8 and start[8:9] != b"{":
            raise Refused(Problem(f"{shard} is not a safetensors file.", _AGAIN))
        if length > MAX_BYTES:
            raise Refused(Problem(f"{shard} has a header over the limit of {MAX_BYTES >> 20} MiB.", _AGAIN))
        if size < 8 + length:
            raise Refused(Problem(f"{shard} is truncated: it ends inside its header, after {size:,} bytes.", _AGAIN))
        file.seek(8)
        header = parse_object(file.read(length), f"The header of {shard}")
    header.pop("__metadata__", None)
    for name, info in header.items():
        if not _well_formed(info):
            raise Refused(Problem(f"{shard} describes tensor {name} with an impossible type, shape or place.", _AGAIN))

    entries, path, end = {}, source.folder / shard, 0
    for name, info in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if info["data_offsets"][0] != end:
            raise Refused(Problem(f"{shard} is damaged: tensor {name} does not start where the last ends.", _AGAIN))
        entries[name] = Entry(name, info["dtype"], tuple(info["shape"]), path, 8 + length + end)
        end = info["data_offsets"][1]
    if size != 8 + length + end:
        state = "truncated" if size < 8 + length + end else "damaged"
        raise Refused(Problem(f"{shard} is {state}: it has {size:,} bytes instead of {8 + length + end:,}.", _AGAIN))
    return entries


def _well_formed(info: Any) -> bool:
    match info:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if len(shape) <= 8:
            if all(type(n) is int and n >= 0 for n in shape) and start <= end:
                return dtype not in DTYPES or math.prod(shape) * DTYPES[dtype].itemsize == end - start
    return False
