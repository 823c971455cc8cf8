"""Checkpoints that are quantized already: their settings, and which tensors make up each matrix."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from mobius.components.errors import MobiusError, Problem, refuse_any
from mobius.components.tensors import Weight, transpose
from mobius.exporter.checkpoint import Account, Checkpoint
from mobius.exporter.packed import Packed, unpack
from mobius.exporter.shard import DTYPES
from mobius.exporter.source import CONFIG, Source
from mobius.tasks.raw import RawConfig

_OTHER = "Export the model's unquantized checkpoint, or one in FP8, AWQ, GPTQ or compressed-tensors' W4A16 or FP8."
_OLD_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
# Activations stay wide, and the config gives each matrix's shape.
_UNUSED = r".*\.((input|output)_(scale|zero_point)|activation_scale|weight_shape)"


@dataclass(frozen=True)
class Scheme:
    packing: str  # awq, gptq, gptq_v2, pack-quantized or fp8
    bits: int
    height: int | None  # rows that share a scale; None for all
    width: int | None  # and columns
    symmetric: bool = True
    act_order: bool = False


def parse_scheme(values: dict[str, Any], source: Source) -> Scheme | None:
    """None for an unquantized checkpoint. Raises `Refused` for settings that mobius cannot follow."""
    key = next((key for key in ("quantization_config", "compression_config", "quantization") if values.get(key)), None)
    raw, origin = (RawConfig(values).section(key) if key else RawConfig({})), CONFIG
    refuse_any(raw.problems)
    for method, name in _OLD_FILES.items():
        if raw.get("quant_method", None if key else method) == method and source.has(name):
            settings = {"quant_method": method, **source.optional_json(name), **raw.values}
            raw, origin = RawConfig(settings), f"{CONFIG} or {name}" if key else name
    if not raw.values:
        return None
    method = str(raw.get("quant_method", "MLX" if "quantization" in values else "no quant_method"))
    if method.lower() not in _PARSERS:
        refuse_any([Problem(f"The checkpoint is quantized ({method[:40]!r}), which mobius does not read.", _OTHER)])
    _forbid(raw, "kv_cache_scheme", "transform_config", "moe_sparsity_config", "rotation", "adapter")
    scheme = _PARSERS[method.lower()](raw)
    refuse_any(replace(problem, cause=problem.cause.replace(CONFIG, origin, 1)) for problem in raw.problems)
    return scheme


def _forbid(raw: RawConfig, *keys: str) -> None:
    for key in filter(raw.get, keys):
        raw.reject(key, "mobius does not implement that", _OTHER)


def _one_of(raw: RawConfig, key: str, *supported: Any) -> Any:
    """The first is the default. Tools differ in the case of names."""
    found = str(raw.get(key, supported[0])).lower()
    if found not in map(str, supported):
        raw.reject(key, f"mobius reads only {', '.join(map(str, supported))}", _OTHER)
    return next((value for value in supported if str(value) == found), supported[0])


def _group(raw: RawConfig, key: str) -> int | None:
    return None if raw.get(key) == -1 else raw.integer(key, 128)


def _block(raw: RawConfig, key: str) -> tuple[int, int]:
    sides = raw.get(key)
    if isinstance(sides, list) and len(sides) == 2 and all(type(x) is int and 0 < x < 1 << 22 for x in sides):
        return sides[0], sides[1]
    raw.reject(key, "it must be two positive whole numbers")
    return 1, 1


def _fp8(raw: RawConfig) -> Scheme:
    _one_of(raw, "fmt", "e4m3")
    _one_of(raw, "expert_dtype", "fp8")
    return Scheme("fp8", 8, *(_block(raw, "weight_block_size") if raw.has("weight_block_size") else (None, None)))


def _awq(raw: RawConfig) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _one_of(raw, key, "gemm")
    if raw.get("backend") == "llm-awq":  # which packs in another way
        _forbid(raw, "backend")
    bits = _one_of(raw, "w_bit" if raw.has("w_bit") else "bits", 4)
    group = _group(raw, "group_size" if raw.has("group_size") else "q_group_size")
    return Scheme("awq", bits, 1, group, symmetric=not raw.flag("zero_point", True))


def _gptq(raw: RawConfig) -> Scheme:
    _forbid(raw, "is_marlin_format")
    # "-:" leaves a layer wide, and an empty rule changes nothing.
    if any(rule and not pattern.startswith("-:") for pattern, rule in raw.section("dynamic").values.items()):
        _forbid(raw, "dynamic")
    packing = _one_of(raw, "checkpoint_format" if raw.has("checkpoint_format") else "format", "gptq", "gptq_v2")
    act_order = raw.flag("desc_act") and not raw.flag("static_groups")
    return Scheme(packing, _one_of(raw, "bits", 4, 8), 1, _group(raw, "group_size"), raw.flag("sym", True), act_order)


def _compressed(raw: RawConfig) -> Scheme:
    _one_of(raw.section("sparsity_config"), "format", "dense")
    form = _one_of(raw, "format", "pack-quantized", "float-quantized", "naive-quantized")
    groups = raw.section("config_groups")
    schemes = {_compressed_group(groups.section(name).section("weights"), form) for name in groups.values}
    if len(schemes) != 1:
        raw.reject("config_groups", "mobius reads one scheme for all quantized weights", _OTHER)
    return schemes.pop() if schemes else Scheme(form, 8, 1, 1)


def _compressed_group(raw: RawConfig, form: str) -> Scheme:
    fp8, symmetric = form != "pack-quantized", raw.flag("symmetric", True)
    _one_of(raw, "type", "float" if fp8 else "int")
    if fp8 and not symmetric:
        raw.reject("symmetric", "mobius reads FP8 without zero points", _OTHER)
    bits = _one_of(raw, "num_bits", *((8,) if fp8 else (8, 4)))
    default, other = ("group", "tensor") if raw.has("group_size") else ("tensor", "group")
    strategy = _one_of(raw, "strategy", default, other, "channel", "block")
    height, width = _block(raw, "block_structure") if strategy == "block" else (1, None)
    if strategy == "group":
        width = _group(raw, "group_size")
    act_order = raw.get("actorder") in (True, "group", "dynamic")
    return Scheme("fp8" if fp8 else form, bits, None if strategy == "tensor" else height, width, symmetric, act_order)


_PARSERS = {"fp8": _fp8, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed}


class Unpacked:
    """A ledger in which each quantized matrix is one tensor, `weight`. The tensors present say which those are."""

    def __init__(self, account: Account, checkpoint: Checkpoint, scheme: Scheme) -> None:
        self._account, self._entries, self._scheme = account, checkpoint.entries, scheme
        self._biases: set[str] = set()  # that the model has

    def __contains__(self, name: str) -> bool:
        return name in self._account or self._is_packed(name)

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name.endswith(".bias"):
            self._biases.add(name)
        if len(shape) == 2 and self._is_packed(name):
            return self._matrix(name.removesuffix("weight"), *shape).weight()
        return self._account.take(name, shape)

    def close(self, ignorable: list[str]) -> None:
        self._account.close([*ignorable, _UNUSED])

    def _is_packed(self, name: str) -> bool:
        if self._scheme.packing == "fp8":
            return name in self._entries and self._entries[name].dtype == "F8_E4M3"
        codes = "weight_packed" if self._scheme.packing == "pack-quantized" else "qweight"
        return name.endswith(".weight") and name.removesuffix("weight") + codes in self._entries

    def _matrix(self, prefix: str, rows: int, columns: int) -> Packed:
        scheme, bits = self._scheme, self._scheme.bits
        height, width = scheme.height or rows, scheme.width or columns
        bands, count = -(-rows // height), -(-columns // width)

        def has(name: str) -> bool:
            return prefix + name in self._entries

        def take(name: str, *shape: int, types: Collection[str] = ("I32",)) -> Weight:
            return self._account.take(prefix + name, shape, types)

        def in_words(fields: int) -> int:
            return -(-fields * bits // 32)

        words = zeros = None
        if scheme.packing in ("fp8", "pack-quantized"):
            name, grid = "weight_scale_inv" if has("weight_scale_inv") else "weight_scale", (bands, count)
            scalar = grid == (1, 1) and has(name) and self._entries[prefix + name].shape in ((), (1,))
            scales = take(name, *(self._entries[prefix + name].shape if scalar else grid), types=DTYPES)
            scales, index = replace(scales, shape=grid), "weight_g_idx"
        else:
            scales, index = transpose(take("scales", count, rows, types=DTYPES)), "g_idx"
            # The first GPTQ format stores each word of zero points less a one in every field, with borrows.
            ones = 0xFFFFFFFF // ((1 << bits) - 1) if scheme.packing == "gptq" else 0
            zeros = transpose(unpack(take("qzeros", count, in_words(rows)), bits, rows, scheme.packing == "awq", ones))
        if scheme.packing == "fp8":
            codes = take("weight", rows, columns, types=["F8_E4M3"])
        elif scheme.packing == "awq":
            codes = transpose(unpack(take("qweight", columns, in_words(rows)), bits, rows, dealt=True))
        elif scheme.packing == "pack-quantized":
            codes = unpack(words := take("weight_packed", rows, in_words(columns)), bits, columns)
            if not scheme.symmetric:
                zeros = transpose(unpack(transpose(take("weight_zero_point", in_words(bands), count)), bits, bands))
        else:
            codes = unpack(words := transpose(take("qweight", in_words(columns), rows)), bits, columns)
        shuffled = count > 1 and (scheme.act_order or has("weight_g_idx"))
        groups = take(index, columns) if shuffled or has(index) else None
        bias = take("bias", rows, types=DTYPES) if has("bias") else None

        def check_bias(span: slice) -> None:
            """AutoGPTQ saves a bias of zeros for a layer that has none."""
            if bias and f"{prefix}bias" not in self._biases and bias.read(slice(0, 1), span).any():
                cause = f"Tensor {bias.name} is not zero, and has no place in the model of config.json."
                raise MobiusError(Problem(cause, "Check that config.json belongs to these weights."))

        kind = "fp8" if scheme.packing == "fp8" else f"int{bits}"
        return Packed(kind, height, width, scheme.symmetric, shuffled, codes, scales, zeros, groups, words, check_bias)
