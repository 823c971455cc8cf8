"""`mobius verify`: a package against transformers on its source.

The package runs first, and its replies join the text, so the reference needs one pass and is never loaded beside it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mobius.components.dtypes import DType
from mobius.components.errors import MobiusError, Problem, Refused
from mobius.components.linear import STORED
from mobius.exporter import manifest
from mobius.exporter.runtime import checks
from mobius.exporter.runtime.settings import read_config
from mobius.exporter.runtime.text import Text
from mobius.exporter.source import Source

if TYPE_CHECKING:
    from mobius.exporter.runtime.reference import Reference
    from mobius.exporter.runtime.rounding import Rounding
    from mobius.exporter.runtime.trial import Trial

_EXPORT_AGAIN = "Export the model again."
_EXTRAS = {"torch": "verify", "onnxruntime": "cpu", "onnxruntime_genai": "cpu"}


@dataclass(frozen=True)
class Report:
    package: str
    model: str
    revision: str | None
    dtype: str
    quantize: str | None
    kv_cache: str | None
    adapter: str | None
    unchecked: tuple[str, ...]  # "unpacking" and "merging", where mobius did that for the reference too
    ran_on: str  # "cpu", "cuda", or "lowered" for a CUDA package that ran on the CPU
    passed: bool
    checks: tuple[checks.Check, ...]


def verify(package: Path, model: str | None = None, adapter: str | None = None) -> Report:
    """Compare `package` with `model` and `adapter`. Each defaults to the one that its mobius.json names."""
    record, config = manifest.read_manifest(package), read_config(package)
    with _reported(f"{package} is damaged", _EXPORT_AGAIN):
        if missing := [name for name in record["files"] if not (package / name).is_file()]:
            raise Refused(Problem(f"{package} lacks {', '.join(missing)}.", "Copy the whole folder, or export again."))
        options, recorded = record["options"], record["source"]
        dtype, yarn, context_length = DType(options["dtype"]), options["yarn"], options["context_length"]
        quantize, kv_cache, merged = options["quantize"], options["kv_cache"], record["adapter"]
        eos, vocabulary = set(np.ravel(config["model"]["eos_token_id"]).tolist()), config["model"]["vocab_size"]
    _require_extras()

    with _reported("transformers could not read the source", "Check that it loads there, or pass --model."):
        source = _locate(model, recorded, "source", "--model")
        lora = _locate(adapter, merged, "adapter", "--adapter") if adapter is not None or merged else None
        from mobius.exporter.runtime.reference import OTHER_SOURCE, Reference
        from mobius.exporter.runtime.rounding import package_rounding
        from mobius.exporter.runtime.trial import try_package

        reference = Reference(source, yarn, context_length, lora)
    if vocabulary != reference.config.vocab_size:
        cause = f"The package has {vocabulary:,} logits, and {source.name} has {reference.config.vocab_size:,}."
        raise MobiusError(Problem(cause, OTHER_SOURCE))

    with _reported(f"{package} could not be run", f"Check the free memory. If there is enough: {_EXPORT_AGAIN}"):
        found = [*_text_checks(package, reference), checks.eos_check(eos, reference.stops, reference.ends)]
        trial = try_package(package, reference.tokenizer.encode, getattr(reference.config, "sliding_window", 0) or 0)
    with _reported("transformers could not run the source", "Check that there is memory for its weights in f32."):
        rounding = package_rounding(package, dtype, quantize not in (None, STORED), kv_cache, trial.ran_on)
        found += _compare(trial, reference, rounding, eos)
    passed = all(check.passed for check in found)
    made = str(dtype), quantize, kv_cache, lora.name if lora else None, reference.own_steps
    return Report(str(package), source.name, source.commit, *made, trial.ran_on, passed, tuple(found))


def _text_checks(package: Path, reference: Reference) -> list[checks.Check]:
    import onnxruntime_genai as og

    tokenizers = og.Tokenizer(str(package)), Text(package), reference.tokenizer
    return [checks.tokenizer_check(*tokenizers), checks.chat_check(*tokenizers)]


def _compare(trial: Trial, reference: Reference, rounding: Rounding, eos: set[int]) -> list[checks.Check]:
    experts = reference.has_experts
    dtype = checks.yardstick(rounding.dtype, experts)
    logits = partial(reference.logits, trial.inputs, checks.ROWS)
    exact = logits(DType.F32)
    rounded = logits(dtype, rounding) if rounding or dtype is not DType.F32 else exact
    noise = checks.distance(rounded, exact, experts)
    if not np.isfinite(astuple(noise)).all():
        fix = "Export with --dtype bf16, or f32 on CPU." if dtype is DType.F16 else "Check the source's weights."
        raise MobiusError(Problem(f"In {dtype}, this model's logits are not finite even in transformers.", fix))
    bound = checks.bounds(noise, len(exact))

    ends = np.cumsum([min(len(tokens), checks.ROWS) for tokens in trial.inputs])
    choices = np.concatenate([exact[end - len(reply) : end] for end, reply in zip(ends, trial.replies, strict=True)])
    choices[:, sorted(eos & reference.ends)] = -np.inf  # the Engine was told not to stop
    tokens = [token for reply in trial.replies for token in reply]
    found = [*checks.logits_checks(checks.distance(trial.logits, exact, experts), bound, len(exact))]
    if "int4" in rounding.formats.values():  # whose noise would hide most faults, so also compare without it
        int4 = logits(DType.F32, replace(rounding, int8=False, cache=None, activations=0))
        rest = checks.bounds(checks.distance(rounded, int4, experts), len(exact))
        found.append(checks.int4_check(checks.distance(trial.logits, int4, experts), rest))
    return [*found, checks.generation_check(tokens, choices, bound, experts, trial.where)]


def _locate(given: str | None, recorded: dict[str, Any], what: str, option: str) -> Source:
    if given is not None:
        return Source.locate(given)
    if recorded["revision"] is None and not Path(recorded["model"]).is_dir():
        cause = f"The package's {what}, {recorded['model']}, is gone."
        raise Refused(Problem(cause, f"Say where it is now with {option}."))
    return Source.locate(recorded["model"], recorded["revision"])


def _require_extras() -> None:
    if missing := {extra: module for module, extra in _EXTRAS.items() if find_spec(module) is None}:
        fix = f'Run pip install ".[{",".join(missing)}]" in the folder of mobius.'
        raise MobiusError(Problem(f"mobius verify needs {' and '.join(missing.values())}.", fix))


@contextmanager
def _reported(cause: str, fix: str) -> Iterator[None]:
    """The runtimes and transformers raise errors of many unrelated types."""
    try:
        yield
    except MobiusError:
        raise
    except Exception as error:
        raise MobiusError(Problem(f"{cause}: {type(error).__name__}: {str(error).strip()}", fix)) from error
