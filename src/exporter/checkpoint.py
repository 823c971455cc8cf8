"""A checkpoint's tensors by name, with an account of which were used."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath

import numpy as np

from mobius.components.dtypes import DType
from mobius.components.errors import Problem, Refused, refuse_any
from mobius.components.tensors import Weight
from mobius.exporter.shard import DTYPES, Entry, read_header
from mobius.exporter.source import Source

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MAX_LISTED = 12  # problems with tensors; a config that does not fit its weights would give thousands

# Left in names by the model's own classes, torch.compile, DistributedDataParallel and peft.
_PREFIX = re.compile(r"^(?:(?:model|language_model|_orig_mod|module|base_model)\.)*")
# Buffers that old versions of transformers saved, and that every version computes from the config.
_DERIVED = r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"
_MISMATCH = "Check that config.json belongs to these weights, and that the checkpoint was saved whole."


class Checkpoint:
    """Tensors are known by their names less any usual prefix: `layers.0.mlp.up_proj.weight`."""

    def __init__(self, source: Source) -> None:
        source.fetch([INDEX])
        self.shards, entries = _read_headers(source)
        self.entries: dict[str, Entry] = {}
        for entry in entries:
            twin = self.entries.setdefault(_PREFIX.sub("", entry.name), entry)
            if twin is not entry:
                raise Refused(Problem(f"Tensors {twin.name} and {entry.name} are the same weight.", "Remove one."))

    @property
    def dtype(self) -> DType | None:
        """The type of most of the matrices, which config.json often misstates."""
        counts = Counter(DTYPES.get(entry.dtype) for entry in self.entries.values() if len(entry.shape) > 1)
        return counts.most_common(1)[0][0] if counts else None


class Account:
    """Hands a checkpoint's tensors to one graph, and notes each that is missing, misshapen or left over."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._entries = checkpoint.entries
        self._unused = dict(checkpoint.entries)
        self._problems: list[Problem] = []

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        entry = self._entries.get(name)
        self._unused.pop(name, None)
        if entry is None and name.startswith("lm_head."):
            fix = "If the head is the embedding, set tie_word_embeddings to true. Otherwise save the whole model again."
            self._note(Problem(f"Tensor {name} is missing, and config.json does not tie it to the embedding.", fix))
        elif entry is None:
            self._note(Problem(f"Tensor model.{name} is missing.", _MISMATCH))
        elif entry.dtype not in DTYPES:
            cause = f"Tensor {entry.name} is stored as {entry.dtype}; mobius reads {', '.join(DTYPES)}."
            self._note(Problem(cause, "Export the model's unquantized checkpoint, in one of those types."))
        elif entry.shape != shape:
            cause = f"Tensor {entry.name} has shape {list(entry.shape)}, but config.json implies {list(shape)}."
            self._note(Problem(cause, _MISMATCH))
        else:
            return entry.weight()
        return Weight(name, shape, DType.F32, lambda rows, columns: np.empty(0))  # never read: close() refuses

    def close(self, ignorable: list[str]) -> None:
        """Refuse unless every tensor was right, and was used or matches one of the `ignorable` patterns."""
        ignored = re.compile("|".join([_DERIVED, *ignorable]))
        for name, entry in self._unused.items():
            if not ignored.fullmatch(name):
                self._note(Problem(f"Tensor {entry.name} has no place in the model of config.json.", _MISMATCH))
        refuse_any(self._problems)

    def _note(self, problem: Problem) -> None:
        if len(self._problems) == MAX_LISTED:
            raise Refused(*self._problems, Problem("More tensors are wrong than are listed here.", _MISMATCH))
        self._problems.append(problem)


def _read_headers(source: Source) -> tuple[list[str], list[Entry]]:
    """The shards that make up the checkpoint, and their tensors. Other files beside them are not looked at."""
    if not source.has(INDEX):
        try:
            return [SINGLE], list(read_header(source, SINGLE).values())
        except FileNotFoundError:
            raise source.lacks(f"{SINGLE} or {INDEX}") from None
    places = source.optional_json(INDEX).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(shard, str) for shard in places.values()):
        raise Refused(Problem(f"{INDEX} has no weight_map from tensors to files.", "Download it again."))
    shards = sorted(set(places.values()))
    return shards, [entry for shard in shards for entry in _read_shard(source, shard, places)]


def _read_shard(source: Source, shard: str, places: Mapping[str, str]) -> Iterator[Entry]:
    path = PureWindowsPath(shard)  # knows the separators and the roots of every platform
    if path.anchor or ".." in path.parts or "\0" in shard:
        raise Refused(Problem(f"{INDEX} names {shard!r}, outside the checkpoint's folder.", "Do not trust this model."))
    try:
        header = read_header(source, shard)
    except FileNotFoundError:
        raise Refused(Problem(f"{shard} is missing, though {INDEX} lists it.", "Download it.")) from None
    # A stale copy in another shard loses to the one that the index names.
    return (entry for name, entry in header.items() if places.get(name, shard) == shard)
