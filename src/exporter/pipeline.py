"""source -> config -> preflight -> graph -> weights -> publish."""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args, get_origin

from mobius.components.dtypes import Array, DType
from mobius.components.errors import MobiusError, Problem, Refused, refuse_any
from mobius.components.linear import STORED
from mobius.exporter.options import Options
from mobius.exporter.plan import Package, Plan
from mobius.exporter.publish import staged
from mobius.exporter.source import Source
from mobius.exporter.summary import Summary, summarize


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    features: str | Iterable[str] = (),
    ep: str = "cuda",
    dtype: str = "auto",
    runtime: str = "ort-genai",
    revision: str | None = None,
    context_length: int | None = None,
    yarn: float | None = None,
    block_size: int | None = None,
    max_batch_size: int | None = None,
    gpu_memory: int | str | None = None,
    quantize: str | None = None,
    kv_cache: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    mtp: bool = True,
    dry_run: bool = False,
    progress: bool = False,
) -> Summary:
    """Export `model`, a folder or a Hugging Face id, to the folder `out`. The options are those of `mobius export`.

    Raises:
        MobiusError: for every failure, with `out` left as it was. It is a `Refused` if preflight found the cause.
    """
    refuse_any(_wrong_types(locals()))
    listed = ",".join([features] if isinstance(features, str) else map(str, features)).split(",")
    names = tuple(sorted({name.strip() for name in listed} - {""}))
    sizes = context_length, block_size, max_batch_size, yarn, gpu_memory
    options = Options(names, ep.lower(), dtype.lower(), runtime, *sizes, quantize, kv_cache, mtp)
    try:
        source = Source.locate(model, revision, progress)
        lora = None if adapter is None else Source.locate(adapter, progress=progress)
        destination = Path(os.path.realpath(os.path.expanduser(out)))  # noqa: PTH111 (pathlib raises for odd paths)
        return _export(Plan.make(source, lora, destination, options), destination, dry_run, progress)
    except OSError as error:
        cause = f"The export failed: {error}"
        raise MobiusError(Problem(cause, "Check the free space and the permissions.")) from error


def _wrong_types(arguments: dict[str, Any]) -> Iterator[Problem]:
    for name, value in arguments.items():
        hint = export.__annotations__[name]
        kinds = tuple(get_origin(kind) or kind for kind in get_args(hint) or [hint])
        fits = isinstance(value, (*kinds, int) if float in kinds else kinds)
        if not fits or (isinstance(value, bool) and hint is not bool) or "\0" in str(value):
            yield Problem(f"{name} cannot be {value!r:.80}.", f"Pass {' or '.join(x.__name__ for x in kinds)}.")


def _export(plan: Plan, out: Path, dry_run: bool, progress: bool) -> Summary:
    package = plan.build()
    if plan.target.quantize and not (package.quantized or plan.weights.scheme):
        cause = f"No matrix can be {plan.target.quantize}: the kernels need a multiple of 64 inputs."
        raise Refused(Problem(cause, "Drop --quantize."))
    if dry_run:
        return summarize(plan, package, out, None)
    plan.source.fetch(plan.weights.checkpoint.shards)
    if (tied := plan.weights.tied(plan.config)) != plan.config.tied:
        plan = replace(plan, config=replace(plan.config, tied=tied))
        package = plan.build()
    probe = _probe(plan) if plan.target.kv_cache else None
    with staged(out, plan.source.folder, max(package.size, probe.size if probe else 0)) as folder:
        if probe:
            package.ranges.extend(_calibrate(plan, probe, folder / "probe", progress))
        _write(package, folder, progress)
        size = sum(path.stat().st_size for path in folder.iterdir())
    return summarize(plan, package, out, size)


def _write(package: Package, folder: Path, progress: bool) -> None:
    from mobius.exporter.draft_head import write_head
    from mobius.exporter.writer import write_model

    write_model(package.graph, folder, progress)
    for name, content in package.files.items():
        (folder / name).write_bytes(content)
    if package.draft_head:
        write_head(package.draft_head, folder)


def _probe(plan: Plan) -> Package:
    """The model with a wide cache, for this machine's CPU: in int8 or in its stored codes, whichever is smaller."""
    config = replace(plan.config, draft_layer=None)
    target = replace(plan.target, ep="cpu", dtype=DType.F32, kv_cache=None, gpu_memory=None)
    formats = ("int8", STORED) if plan.target.quantize == STORED else ("int8",)
    probes = (replace(plan, config=config, target=replace(target, quantize=form)).build() for form in formats)
    return min(probes, key=lambda probe: probe.size)


def _calibrate(plan: Plan, probe: Package, folder: Path, progress: bool) -> list[Array]:
    from mobius.exporter.runtime.calibration import measure_ranges

    folder.mkdir()
    _write(probe, folder, progress)
    ranges = measure_ranges(folder, plan.config.positions.rope)
    shutil.rmtree(folder)
    return ranges
