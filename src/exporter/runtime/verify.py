"""`mobius verify`: a package against transformers on its source.

The package runs first, and its replies join the text, so the reference needs one pass and is never loaded beside it.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mobius.components.dtypes import Array, DType
from mobius.components.errors import MobiusError, Problem, Refused
from mobius.components.linear import STORED
from mobius.exporter import manifest
from mobius.exporter.genai_config import MODEL
from mobius.exporter.runtime import checks
from mobius.exporter.runtime.engine import Sampling, paged_settings, read_config, uses_cuda
from mobius.exporter.runtime.generators import open_engine
from mobius.exporter.runtime.sample import PROSE
from mobius.exporter.runtime.text import Text
from mobius.exporter.source import Source

if TYPE_CHECKING:
    from mobius.exporter.runtime.reference import Reference, Rounding

LENGTH = 256  # about the least that a prompt has, where the context allows
REPLY = 24  # tokens generated for each prompt
ROWS = 288  # logits are compared for this many tokens at the end of each sequence
CHUNK = 200  # tokens of a prompt in one step
MAX_WINDOW = 4096  # the text reaches past a sliding window up to this size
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
    ran_on: str  # "cpu", "cuda", or "lowered" for a CUDA package that ran on the CPU in standard ops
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

        reference = Reference(source, yarn, context_length, lora)
    if vocabulary != reference.config.vocab_size:
        cause = f"The package has {vocabulary:,} logits, and {source.name} has {reference.config.vocab_size:,}."
        raise MobiusError(Problem(cause, OTHER_SOURCE))

    with _reported(f"{package} could not be run", f"Check the free memory. If there is enough: {_EXPORT_AGAIN}"):
        found = [*_text_checks(package, reference), checks.eos_check(eos, reference.stops, reference.ends)]
        with _runnable(package, uses_cuda(config)) as (folder, ran_on):
            run = _run_package(folder, config, reference)
    with _reported("transformers could not run the source", "Check that there is memory for its weights in f32."):
        rounding = _rounding(package, dtype, quantize not in (None, STORED), kv_cache, ran_on)
        found += _compare(run, reference, rounding, eos)
    passed = all(check.passed for check in found)
    made = str(dtype), quantize, kv_cache, lora.name if lora else None
    return Report(str(package), source.name, source.commit, *made, reference.own_steps, ran_on, passed, tuple(found))


def _text_checks(package: Path, reference: Reference) -> list[checks.Check]:
    import onnxruntime_genai as og

    tokenizers = og.Tokenizer(str(package)), Text(package), reference.tokenizer
    return [checks.tokenizer_check(*tokenizers), checks.chat_check(*tokenizers)]


@contextmanager
def _runnable(package: Path, cuda: bool) -> Iterator[tuple[Path, str]]:
    from mobius.exporter.runtime.lowering import lower_package
    from mobius.exporter.runtime.session import has_gpu

    if not cuda or has_gpu():
        yield package, "cuda" if cuda else "cpu"
    else:
        with tempfile.TemporaryDirectory(prefix="mobius-verify-") as folder:
            lower_package(package, Path(folder))
            yield Path(folder), "lowered"


@dataclass(frozen=True)
class _Run:
    """What a package made of the text."""

    inputs: list[list[int]]  # each prompt with its reply, less the last token
    replies: list[list[int]]
    logits: Array  # of the last ROWS tokens of each input in turn
    where: str


def _run_package(folder: Path, config: dict[str, Any], reference: Reference) -> _Run:
    """One reply crosses a page boundary. The other follows a longer prompt, which outgrows any sliding window."""
    from mobius.exporter.runtime.session import block_size

    context_length, block = config["model"]["context_length"], block_size(config)
    window = getattr(reference.config, "sliding_window", 0) or 0
    count = min(REPLY, context_length // 2)
    boundary = min(max(block, LENGTH), (context_length - 2) // block * block) or context_length
    second = max(LENGTH, window if window <= MAX_WINDOW and window < context_length else 0) + 2 * checks.RUN
    lengths = [min(length, context_length - count) for length in (boundary - count // 2, second)]
    texts = PROSE, "\n\n".join(PROSE.split("\n\n")[::-1]).lstrip()
    prompts = [list(islice(cycle(reference.tokenizer.encode(x)), n)) for x, n in zip(texts, lengths, strict=True)]

    paged = bool(paged_settings(config))
    blocks = sum(-(-(length + count) // block) for length in lengths)
    blocks *= 8 if "mtp" in config["model"] else 1  # the head's pools come out of these, and may be the wider ones
    overlay = {"engine": {"dynamic_batching": {"num_blocks": blocks}}} if paged else {}
    replies = open_engine(folder, overlay).generate(
        prompts, Sampling(count, count, temperature=0, repetition_penalty=1)
    )
    if any(len(reply) != count for reply in replies):
        raise RuntimeError(f"the Engine gave {[len(reply) for reply in replies]} tokens, not {count} for each prompt")
    inputs = [[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
    where = f"across the page boundary at {boundary}" if boundary < context_length else "within the only page"
    return _Run(inputs, replies, _graph_logits(folder, inputs, lengths), where if paged else "with a dynamic cache")


def _graph_logits(folder: Path, inputs: list[list[int]], prompt_lengths: list[int]) -> Array:
    """The sequences share each step: prompts go in by chunks, and then replies by single tokens."""
    from mobius.exporter.runtime.session import Session, shuffled_pages

    session = Session(folder)
    session.allocate(shuffled_pages([len(tokens) for tokens in inputs], session.block_size))
    queues = [
        np.split(tokens, [*range(CHUNK, n, CHUNK), *range(n, len(tokens))])
        for tokens, n in zip(map(np.array, inputs), prompt_lengths, strict=True)
    ]
    kept: list[list[Array]] = [[] for _ in inputs]
    while any(queues):
        for i, logits in session.step({i: queue.pop(0).tolist() for i, queue in enumerate(queues) if queue}).items():
            kept[i] = [*kept[i], *logits][-ROWS:]
    return np.stack([row for rows in kept for row in rows])


def _compare(run: _Run, reference: Reference, rounding: Rounding, eos: set[int]) -> list[checks.Check]:
    experts = reference.has_experts
    dtype = checks.yardstick(rounding.dtype, experts)
    exact = reference.logits(run.inputs, ROWS, DType.F32)
    rounded = reference.logits(run.inputs, ROWS, dtype, rounding) if rounding or dtype is not DType.F32 else exact
    noise = checks.distance(rounded, exact, experts)
    if not np.isfinite(astuple(noise)).all():
        fix = "Export with --dtype bf16, or f32 on CPU." if dtype is DType.F16 else "Check the source's weights."
        raise MobiusError(Problem(f"In {dtype}, this model's logits are not finite even in transformers.", fix))
    bound = checks.bounds(noise, len(exact))

    ends = np.cumsum([min(len(tokens), ROWS) for tokens in run.inputs])
    choices = np.concatenate([exact[end - len(reply) : end] for end, reply in zip(ends, run.replies, strict=True)])
    choices[:, sorted(eos & reference.ends)] = -np.inf  # the Engine was told not to stop
    tokens = [token for reply in run.replies for token in reply]
    found = [*checks.logits_checks(checks.distance(run.logits, exact, experts), bound, len(exact))]
    if "int4" in rounding.formats.values():  # whose noise would hide most faults, so also compare without it
        int4 = reference.logits(run.inputs, ROWS, DType.F32, replace(rounding, int8=False, cache=None, activations=0))
        rest = checks.bounds(checks.distance(rounded, int4, experts), len(exact))
        found.append(checks.int4_check(checks.distance(run.logits, int4, experts), rest))
    return [*found, checks.generation_check(tokens, choices, bound, experts, run.where)]


def _rounding(package: Path, dtype: DType, rounds_weights: bool, cache: str | None, ran_on: str) -> Rounding:
    """The graph gives each module's format, under names like `layers.0.mlp.gate_proj+up_proj.MatMulNBits_7`."""
    import onnx_ir as ir

    from mobius.exporter.runtime.reference import Rounding

    formats: dict[str, str] = {}
    activations = 0
    for node in ir.load(package / MODEL).graph:
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        fp8 = "Fp8" in node.op_type or settings.get("quant_type") == "fp8"
        if rounds_weights and (fp8 or settings.get("bits", settings.get("expert_weight_bits")) == 4):
            *scope, modules, _ = str(node.name).split(".")
            formats |= {
                ".".join([*scope, module.partition(":")[0]]): "fp8" if fp8 else "int4" for module in modules.split("+")
            }
        if "accuracy_level" in settings or (node.op_type == "QMoE" and not fp8 and ran_on != "cuda"):
            activations = max(activations, settings["block_size"])  # these CPU kernels multiply in int8
    return Rounding(dtype, formats, rounds_weights, cache, activations)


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
