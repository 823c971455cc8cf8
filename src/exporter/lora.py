"""A PEFT LoRA adapter, merged into each weight as the weight is read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from mobius.components.dtypes import Array, DType
from mobius.components.errors import Problem, Refused, refuse_any
from mobius.components.tensors import Weight, cast, equal
from mobius.exporter.checkpoint import MAX_LISTED
from mobius.exporter.shard import DTYPES, Entry, Shard
from mobius.exporter.source import Source
from mobius.tasks.decoder import EMBEDDING, HEAD, VISION

if TYPE_CHECKING:
    from mobius.exporter.weights import Ledger

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Settings that are followed here, or have no effect on a trained adapter. Any other must be off.
_KNOWN = re.compile(
    r"r|bias|use_rslora|lora_(alpha|dropout)|(rank|alpha|layers)_pattern|(target|exclude)_modules|layers_to_transform"
    r"|modules_to_save|ensure_weight_tying|(target_)?modules_to_tie|init_lora_weights|(eva|loftq|runtime)_config"
    r"|(peft|task)_type|peft_version|auto_mapping|base_model_name_or_path|revision|inference_mode|fan_in_fan_out"
    r"|megatron_core|qalora_group_size"
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
_KEY = re.compile(r"base_model\.model\.(model\.(?:language_model\.)?|(?=lm_head\.))(.+)")
_TWINS = {EMBEDDING: HEAD, HEAD: EMBEDDING}
_MERGE = "Merge it with peft's merge_and_unload() if peft can, and export the result without --adapter."
_OTHER_BASE = "Export the model that the adapter was trained on. If its vocabulary was resized, save it at that size."
_SAVE = "Save the adapter again with peft's save_pretrained()."


class Adapter:
    """Tensors have the checkpoint's short names: `layers.0.mlp.up_proj.lora_A.weight`."""

    def __init__(self, source: Source) -> None:
        self.source, config = source, source.optional_json(CONFIG)
        refuse_any(_unsupported(source, config))
        source.fetch([TENSORS])
        self.entries: dict[str, Entry] = {}
        self.updates: dict[str, tuple[int, float]] = {}  # each module's rank and scale
        root = "model."  # of the decoder's modules, as the adapter's patterns see them
        for entry in Shard(source, TENSORS).entries():
            key = _KEY.fullmatch(entry.name)
            if not (key and key[2].startswith(f"{VISION}.")):
                self.entries[key[2].replace(".base_layer.", ".") if key else f"?{entry.name}"] = entry
                root = (key and key[1]) or root
        for name in list(self.entries):  # a layer in modules_to_save that is also saved as an embedding comes thrice
            if (plain := re.sub(r"\.(modules_to_save|original_module)\.", ".", name)) != name and plain in self.entries:
                del self.entries[name]
        try:
            for module in {name.rpartition(".lora_")[0] for name in self.entries} - {""}:
                if _is_target(config, path := module if module == "lm_head" else root + module):
                    rank = _setting(config, "rank_pattern", "r", path)
                    alpha = _setting(config, "alpha_pattern", "lora_alpha", path)
                    self.updates[module] = rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
            copies = tuple(f"{module}.weight" for module in config.get("modules_to_save") or ())
            self.copied = {name for name in _TWINS if (root + name).endswith(copies)}
        except (re.error, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            cause = f"{CONFIG} has an impossible rank, alpha or pattern of modules: {error}."
            raise Refused(Problem(cause, _SAVE)) from None
        if not self.entries:
            raise Refused(Problem(f"{TENSORS} holds no tensors.", _SAVE))


def _unsupported(source: Source, config: dict[str, Any]) -> Iterator[Problem]:
    if not source.has(CONFIG):
        yield Problem(f"{source.name} has no {CONFIG}.", "Pass --adapter a folder that peft's save_pretrained() wrote.")
    elif config.get("peft_type") != "LORA":
        yield Problem(f"The adapter's peft_type is {config.get('peft_type')!r:.40}; mobius merges only LoRA.", _MERGE)
    else:
        for name, value in config.items():
            plain = value in _PLAIN_INITS if name == "init_lora_weights" else _KNOWN.fullmatch(name) or not value
            if not plain:
                yield Problem(f"The adapter sets {name!r:.60} to {value!r:.80}, which mobius does not merge.", _MERGE)
        if not source.has(TENSORS) and source.has("adapter_model.bin"):
            cause = f"{source.name} holds only adapter_model.bin, a pickle, which can run code when it is read."
            yield Problem(cause, "If you trust it, load it in peft and save_pretrained() it, which writes safetensors.")
        elif not source.has(TENSORS):
            yield Problem(f"{source.name} has no {TENSORS}.", _SAVE)


def _setting(config: dict[str, Any], patterns: str, default: str, path: str) -> Any:
    """The first pattern that matches the end of the module's path decides."""
    found = (value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", path))
    return next(found, config.get(default, 8))


def _is_target(config: dict[str, Any], path: str) -> bool:
    """peft drops the tensors of a module that the config does not select."""

    def selects(setting: str) -> bool:
        names = config.get(setting) or ()
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, path))
        return any(f".{path}".endswith(f".{name}") for name in names)

    layers, layer = config.get("layers_to_transform"), re.search(r"model\.layers\.(\d+)\.", path)
    if layer and layers not in (None, []) and int(layer[1]) not in np.ravel(layers):
        return False
    if path == "lm_head" and config.get("ensure_weight_tying") and _is_target(config, "model.embed_tokens"):
        return True
    return selects("target_modules") and not selects("exclude_modules")


class Merged:
    """A ledger of `base` with the adapter applied. `tied` is what config.json says of the embedding and the head."""

    def __init__(self, base: Ledger, adapter: Adapter, tied: bool) -> None:
        self._base, self._adapter, self._tied = base, adapter, tied
        self._unused = dict(adapter.entries)
        self._problems: list[Problem] = []
        # An adapter may change a tied embedding and not the head, so each gets a tensor of its own.
        self._parted = tied and any(name.startswith(("embed_tokens.", "lm_head.")) for name in adapter.entries)

    def __contains__(self, name: str) -> bool:
        return name in self._base or (self._parted and name in _TWINS)

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self._vocabulary(name, shape) if self._parted and name in _TWINS else self._base.take(name, shape)
        if name in self._adapter.entries:
            weight = self._own(name, shape) or weight
        module = name.removesuffix(".weight")
        if module not in self._adapter.updates or len(shape) != 2:
            return weight
        (rank, scale), lookup = self._adapter.updates[module], name == EMBEDDING
        key = f"{module}.lora_embedding_{{}}" if lookup else f"{module}.lora_{{}}.weight"
        outputs, inputs = shape[::-1] if lookup else shape
        a, b = self._own(key.format("A"), (rank, inputs)), self._own(key.format("B"), (outputs, rank))
        return _updated(weight, a, b, scale, lookup) if a and b else weight

    def close(self, ignorable: list[str]) -> None:
        self._base.close(ignorable)
        for entry in self._unused.values():
            cause = f"The adapter's tensor {entry.name} matches nothing that the model has and {CONFIG} selects."
            self._problems.append(Problem(cause, _OTHER_BASE))
        refuse_any(self._problems[:MAX_LISTED])

    def _vocabulary(self, name: str, shape: tuple[int, ...]) -> Weight:
        """peft loads a saved embedding layer in place, so it reaches a tied twin. `modules_to_save` makes a copy."""
        own, twin = (self._base.take(x if x in self._base else _TWINS[x], shape) for x in (name, _TWINS[name]))
        in_place = _TWINS[name] in self._adapter.entries.keys() - self._adapter.copied
        if not (in_place and (saved := self._own(_TWINS[name], shape))):
            return own
        chosen = cache(lambda: cast(saved if equal(own, twin) else own, DType.F32))
        return Weight(own.name, shape, DType.F32, lambda rows, columns: chosen().read(rows, columns))

    def _own(self, name: str, shape: tuple[int, ...]) -> Weight | None:
        entry = self._adapter.entries.get(name)
        self._unused.pop(name, None)
        if entry is None:
            self._problems.append(Problem(f"The adapter's tensor {name} is missing.", _SAVE))
        elif entry.dtype not in DTYPES:
            self._problems.append(Problem(f"The adapter's tensor {entry.name} is stored as {entry.dtype}.", _SAVE))
        elif entry.shape != shape:
            cause = f"The adapter's tensor {entry.name} has shape {list(entry.shape)}, where {list(shape)} would fit."
            self._problems.append(Problem(cause, _OTHER_BASE))
        else:
            return entry.weight()
        return None


def _updated(weight: Weight, a: Weight, b: Weight, scale: float, transposed: bool) -> Weight:
    """`weight + scale * B A` in f32. An embedding's update is transposed."""
    rank = slice(0, a.rows)

    @np.errstate(all="ignore")  # the graph's cast reports what is not finite
    def read(rows: slice, columns: slice) -> Array:
        outputs, inputs = (columns, rows) if transposed else (rows, columns)
        update = _on_grid(b.read(outputs, rank)) @ _on_grid(a.read(rank, inputs).T).T
        update *= scale
        merged: Array = (update.T if transposed else update).astype(np.float32, order="C")
        merged += weight.read(rows, columns).astype(np.float32)
        return merged

    return Weight(f"{weight.name} with the adapter", weight.shape, DType.F32, read)


def _on_grid(factor: Array) -> Array:
    """Each row rounded to about f32's precision at its largest value, so that products of rows are exact in f64.

    No order of summation then changes a bit: a weight is the same in any tile, on any number of threads.
    """
    values, digits = factor.astype(np.float64), (53 - factor.shape[1].bit_length()) // 2
    step = np.ldexp(1.0, np.frexp(np.abs(values).max(1, keepdims=True))[1] - digits)
    rounded: Array = np.rint(values / step) * step
    return rounded
