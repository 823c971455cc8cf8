"""source -> config -> preflight -> graph -> weights -> publish."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mobius.components.cache import Cache
from mobius.components.errors import MobiusError, Problem
from mobius.components.tensors import equal
from mobius.exporter import genai_config, manifest
from mobius.exporter.checkpoint import Account, Checkpoint
from mobius.exporter.generation import parse_generation
from mobius.exporter.jsonfile import encode
from mobius.exporter.memory import Fit, fit
from mobius.exporter.options import Options
from mobius.exporter.preflight import preflight
from mobius.exporter.publish import destination_problems, staged
from mobius.exporter.source import Source
from mobius.exporter.summary import Summary, notes
from mobius.exporter.tokenizer import prepare_tokenizer
from mobius.tasks.config import DecoderConfig
from mobius.tasks.decoder import EMBEDDING, HEAD, build_decoder
from mobius.tasks.task import Target

if TYPE_CHECKING:
    import onnx_ir as ir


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
    dry_run: bool = False,
    progress: bool = False,
) -> Summary:
    """Export `model`, a folder or a Hugging Face id, to the folder `out`. The options are those of `mobius export`.

    Raises:
        MobiusError: for every failure, with `out` left as it was. It is a `Refused` if preflight found the cause.
    """
    listed = ",".join([features] if isinstance(features, str) else features).split(",")
    names = tuple(sorted({name.strip() for name in listed} - {""}))
    options = Options(
        names, ep.lower(), dtype.lower(), runtime, context_length, block_size, max_batch_size, yarn, gpu_memory
    )
    try:
        return _export(Source.locate(model, revision), Path(out).expanduser().resolve(), options, dry_run, progress)
    except OSError as error:
        raise MobiusError(
            Problem(f"The export failed: {error}", "Check the free space and the permissions.")
        ) from error


def _export(source: Source, out: Path, options: Options, dry_run: bool, progress: bool) -> Summary:
    values = source.config()
    config = preflight(values, options, list(destination_problems(out, source.folder)))
    checkpoint = Checkpoint(source)
    target = options.target(config.positions.default_length, checkpoint.dtype)
    tokenizer = prepare_tokenizer(source, config.vocabulary)
    generation = parse_generation(source, values, tokenizer, config.vocabulary)
    graph, cache, memory = _build(checkpoint, config, target)

    from mobius.exporter.writer import DATA, weight_bytes, write_model

    if not dry_run:
        source.fetch(checkpoint.shards)
        if (tied := _really_tied(checkpoint, config)) != config.tied:
            graph, cache, memory = _build(checkpoint, replace(config, tied=tied), target)
    settings = genai_config.genai_config(config, target, cache, generation, memory)
    files = {**tokenizer.files, genai_config.FILE: encode(settings)}
    record = manifest.manifest(source, values["model_type"], target, [genai_config.MODEL, DATA, *files])
    files[manifest.FILE] = encode(record)
    size = weight_bytes(graph) + sum(map(len, files.values()))
    if not dry_run:
        with staged(out, source.folder, size) as folder:
            write_model(graph, folder, progress)
            for name, content in files.items():
                (folder / name).write_bytes(content)
            size = sum(path.stat().st_size for path in folder.iterdir())
    return Summary(
        model=source.name,
        revision=source.commit,
        model_type=values["model_type"],
        out=str(out),
        dry_run=dry_run,
        features=target.features,
        ep=target.ep,
        dtype=str(target.dtype),
        runtime=target.runtime,
        context_length=target.context_length,
        size_bytes=size,
        cache_bytes_per_token=cache.bytes_per_token,
        gpu_memory=memory,
        files=tuple(record["files"]),
        notes=(*notes(values, checkpoint, config, target), *tokenizer.notes, *generation.notes),
    )


def _build(checkpoint: Checkpoint, config: DecoderConfig, target: Target) -> tuple[ir.Model, Cache, Fit | None]:
    """The graph, with lazy weights. Building it checks every tensor's header."""
    from mobius.components.graph import Graph  # loads onnxscript, which a refusal from the config must not wait for

    account = Account(checkpoint)
    g = Graph(account, target.dtype, target.cuda)
    cache = build_decoder(g, config, target)
    if HEAD in account:
        account.take(HEAD, (config.vocabulary, config.norm.size))  # a tied model may store a second copy
    account.close([rf"layers\.{len(config.layers) + i}\..*" for i in range(config.prediction_layers)])
    graph = g.finish()
    sizes = [value.const_value.nbytes for value in graph.graph.initializers.values() if value.const_value is not None]
    return graph, cache, fit(target.gpu_memory, sizes, config, target, cache) if target.gpu_memory else None


def _really_tied(checkpoint: Checkpoint, config: DecoderConfig) -> bool:
    """Where both matrices are stored, their values decide, whatever the config says."""
    if not {EMBEDDING, HEAD} <= checkpoint.entries.keys():
        return config.tied
    return equal(checkpoint.entries[EMBEDDING].weight(), checkpoint.entries[HEAD].weight())
