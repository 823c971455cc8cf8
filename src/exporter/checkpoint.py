"""A checkpoint's tensors by name, with an account of which were used."""

import os
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from mobius.components.dtypes import DType
from mobius.components.errors import Problem, Refused, refuse_any
from mobius.components.tensors import Weight
from mobius.exporter.jsonfile import over_limit
from mobius.exporter.shard import DTYPES, MAX_NAME, Entry, Shard, is_plain
from mobius.exporter.source import INDEX, MERGE_ADAPTER, SINGLE, Source
from mobius.tasks.decoder import DRAFT_HEAD

MAX_SHARDS = 2048  # DeepSeek-V3 has 163
MAX_TENSORS = 320_000  # Qwen3-Next in GPTQ has 297,000
MAX_HEADER_BYTES = 48 << 20  # of all shards together; a tensor takes about 130
MAX_LISTED = 12  # problems with tensors; a config that does not fit its weights would give thousands

# Left in names by the model's own classes, DistributedDataParallel and peft; by torch.compile and FSDP, at any depth.
_WRAPPERS = re.compile(
    r"^(?:(?:model|language_model|module|base_model|_orig_mod|_\w+_wrapped_module)\.)+"
    r"|\._(?:orig_mod|\w+_wrapped_module)(?=\.)"
)
# Buffers that old versions of transformers saved, and that every version computes from the config.
_DERIVED = r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"
_MISMATCH = "Check that config.json belongs to these weights, and that the checkpoint was saved whole."

_Kind = tuple[str, str, tuple[int, ...], Shard]  # the stored name with NUL for the short one; type, shape and file


class Entries(Mapping[str, Entry]):
    """Tensors by their names less any usual prefix: `layers.0.mlp.up_proj.weight`.

    There may be 300,000, most of which differ only in name and offset. So an `Entry` is put together when asked for.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._numbers: dict[str, int] = {}
        self._offsets, self._kinds, kinds = array("q"), list[_Kind](), dict[_Kind, _Kind]()
        for number, entry in enumerate(entries):
            if self._numbers.setdefault(name := _WRAPPERS.sub("", entry.name), number) != number:
                twin = self[name]
                cause = f"{twin.name} in {twin.shard.name} and {entry.name} in {entry.shard.name} are the same tensor."
                raise Refused(Problem(cause, "Save the checkpoint again, with one of them."))
            kind = entry.name.replace(name, "\0"), entry.dtype, entry.shape, entry.shard
            self._kinds.append(kinds.setdefault(kind, kind))
            self._offsets.append(entry.offset)

    def __getitem__(self, name: str) -> Entry:
        pattern, dtype, shape, shard = self._kinds[number := self._numbers[name]]
        return Entry(pattern.replace("\0", name), dtype, shape, shard, self._offsets[number])

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.shards, places = _find_shards(source)
        self.entries = Entries(_select_entries(list(_open_shards(source, self.shards)), places))

    @property
    def dtype(self) -> DType | None:
        """The type of most of the matrices, which config.json often misstates. Codes and scales have no say."""
        weights = (self.entries[name] for name in self.entries if name.endswith((".weight", "_proj")))
        counts = Counter(DTYPES[x.dtype] for x in weights if len(x.shape) > 1 and x.dtype in DTYPES)
        return counts.most_common(1)[0][0] if counts else None


class Account:
    """Hands a checkpoint's tensors to one graph, and notes each that is missing, misshapen or left over."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._entries = checkpoint.entries
        self._unused = dict.fromkeys(checkpoint.entries)
        self._problems: list[Problem] = []

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def take(self, name: str, shape: tuple[int, ...], types: Collection[str] = DTYPES) -> Weight:
        entry = self._entries.get(name)
        self._unused.pop(name, None)
        if entry is None and name.startswith("lm_head."):
            fix = "If the head is the embedding, set tie_word_embeddings to true. Otherwise save the whole model again."
            self._note(Problem(f"Tensor {name} is missing, and config.json does not tie it to the embedding.", fix))
        elif entry is None:
            self._note(Problem(f"Tensor model.{name} is missing.", _MISMATCH))
        elif entry.dtype not in types:
            cause = f"Tensor {entry.name} is stored as {entry.dtype}; mobius reads {', '.join(types)}."
            self._note(Problem(cause, "Check config.json's quantization_config, or export an unquantized checkpoint."))
        elif entry.shape != shape:
            cause = f"Tensor {entry.name} has shape {list(entry.shape)}, but config.json implies {list(shape)}."
            self._note(Problem(cause, _MISMATCH))
        else:
            return entry.weight()
        return Weight(name, shape, DType.F32, lambda rows, columns: np.empty(0))  # never read: close() refuses

    def close(self, ignorable: list[str]) -> None:
        """Refuse unless every tensor was right, and was used or matches one of the `ignorable` patterns."""
        ignored = re.compile("|".join([_DERIVED, *ignorable]))
        for entry in (self._entries[name] for name in self._unused if not ignored.fullmatch(name)):
            self._note(Problem(f"Tensor {entry.name} has no place in the model of config.json.", _MISMATCH))
        self._unused.clear()  # the experts' recipes keep this account until they are written
        refuse_any(self._problems)

    def _note(self, problem: Problem) -> None:
        if re.search(rf"[ .]{DRAFT_HEAD}\.", problem.cause):
            problem = replace(problem, fix=f"{problem.fix} If this is a prediction head, --no-mtp leaves it out.")
        if problem in self._problems:
            return
        if len(self._problems) == MAX_LISTED:
            raise Refused(*self._problems, Problem("More tensors are wrong than are listed here.", _MISMATCH))
        self._problems.append(problem)


def _find_shards(source: Source) -> tuple[list[str], dict[str, str]]:
    """The files that make up the checkpoint, and where its index, if it has one, places each tensor."""
    if not (source.has(INDEX) or source.has(SINGLE)):
        raise source.lacks(f"{SINGLE} or {INDEX}")
    if source.has("adapter_config.json") and any(source.has(f"adapter_model.{end}") for end in ("safetensors", "bin")):
        cause = f"{source.name} holds a PEFT adapter beside its weights, and the export would leave it out."
        raise Refused(Problem(cause, f"{MERGE_ADAPTER} If it is merged already, use a folder without adapter_* files."))
    if not source.has(INDEX):
        return [SINGLE], {}
    shards, places = _read_index(source)
    missing = [shard for shard in shards if not source.has(shard)]
    if missing == shards and source.has(SINGLE):  # save_pretrained() removes an earlier save's shards, not their index
        return [SINGLE], {}
    if missing:
        cause = f"{missing[0]} is missing, though {INDEX} lists it ({len(missing)} of {len(shards)} files are missing)."
        raise Refused(Problem(cause, "Finish the download or the copy."))
    return shards, places


def _read_index(source: Source) -> tuple[list[str], dict[str, str]]:
    places = source.optional_json(INDEX).get("weight_map")
    if not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise Refused(Problem(f"{INDEX} has no weight_map from tensors to files.", "Download it again."))
    shards = sorted(set(places.values()))
    if len(places) > MAX_TENSORS or len(shards) > MAX_SHARDS:
        raise over_limit(INDEX, f"{MAX_TENSORS:,} tensors in {MAX_SHARDS:,} files")
    for shard in shards:
        if not _is_inside(source.folder, shard):
            cause = f"{INDEX} names {shard[:MAX_NAME]!r}, which is not a file's name inside the checkpoint's folder."
            raise Refused(Problem(cause, "Check where the checkpoint came from. Its shards belong beside the index."))
    return shards, places


def _is_inside(folder: Path, name: str) -> bool:
    """The file itself may be a link, as in the hub cache, but not a folder on the way to it."""
    path = PureWindowsPath(name)  # knows the separators and the roots of every platform
    if not is_plain(name) or path.anchor or ".." in path.parts or not path.parts:
        return False
    return Path(os.path.realpath((folder / name).parent)).is_relative_to(os.path.realpath(folder))


def _open_shards(source: Source, names: Sequence[str]) -> Iterator[Shard]:
    size = count = 0
    for shard in (Shard(source, name) for name in names):
        size += len(shard.header)
        count += shard.header.count(b"{") - 2  # less the header and its metadata; parsing would take seconds
        if size > MAX_HEADER_BYTES or count > MAX_TENSORS:
            raise over_limit("The checkpoint", f"{MAX_TENSORS:,} tensors in {MAX_HEADER_BYTES >> 20} MiB of headers")
        yield shard


def _select_entries(shards: Sequence[Shard], places: Mapping[str, str]) -> Iterator[Entry]:
    awaited = dict(places)
    for shard in shards:
        for entry in shard.entries():
            if places.get(entry.name, shard.name) == shard.name:  # a copy elsewhere loses to the one the index names
                awaited.pop(entry.name, None)
                yield entry
    for name, place in awaited.items():
        cause = f"Tensor {name[:MAX_NAME]!r} is not in {place}, where {INDEX} places it."
        raise Refused(Problem(cause, "The index and the shards are from different saves. Download or save them again."))
