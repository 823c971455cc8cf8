"""source -> config -> preflight -> graph -> weights -> publish."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mobius.components.cache import Cache
from mobius.components.errors import MobiusError, Problem
from mobius.components.rope import LongRope
from mobius.components.tensors import equal
from mobius.exporter import genai_config, manifest
from mobius.exporter.checkpoint import Account, Checkpoint
from mobius.exporter.generation import parse_generation
from mobius.exporter.jsonfile import encode
from mobius.exporter.options import Options
from mobius.exporter.preflight import preflight
from mobius.exporter.publish import destination_problems, staged
from mobius.exporter.source import Source
from mobius.exporter.tokenizer import prepare_tokenizer
from mobius.tasks.config import DecoderConfig
from mobius.tasks.decoder import EMBEDDING, HEAD, build_decoder
from mobius.tasks.task import Target

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Summary:
    """What an export wrote, or what a dry run would write."""

    model: str
    revision: str | None
    model_type: str
    out: str
    dry_run: bool
    features: tuple[str, ...]
    ep: str
    dtype: str
    runtime: str
    context_length: int
    size_bytes: int
    cache_bytes_per_token: int
    files: tuple[str, ...]
    notes: tuple[str, ...]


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
    dry_run: bool = False,
    progress: bool = False,
) -> Summary:
    """Export `model`, a folder or a Hugging Face id, to the folder `out`. The options are those of `mobius export`.

    Raises:
        MobiusError: for every failure, with `out` left as it was. It is a `Refused` if preflight found the cause.
    """
    listed = ",".join([features] if isinstance(features, str) else features).split(",")
    names = tuple(sorted({name.strip() for name in listed} - {""}))
    options = Options(names, ep.lower(), dtype.lower(), runtime, context_length, block_size, max_batch_size, yarn)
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
    graph, cache = _build(checkpoint, config, target)

    from mobius.exporter.writer import DATA, weight_bytes, write_model

    if not dry_run:
        source.fetch(checkpoint.shards)
        if (tied := _really_tied(checkpoint, config)) != config.tied:
            graph, cache = _build(checkpoint, replace(config, tied=tied), target)
    files = {**tokenizer.files, genai_config.FILE: encode(genai_config.genai_config(config, target, cache, generation))}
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
        files=tuple(record["files"]),
        notes=tuple(_notes(values, config, target)),
    )


def _build(checkpoint: Checkpoint, config: DecoderConfig, target: Target) -> tuple[ir.Model, Cache]:
    """The graph, with lazy weights. Building it checks every tensor's header."""
    from mobius.components.graph import Graph  # loads onnxscript, which a refusal from the config must not wait for

    account = Account(checkpoint)
    g = Graph(account, target.dtype, target.cuda)
    cache = build_decoder(g, config, target)
    if HEAD in account:
        account.take(HEAD, (config.vocabulary, config.norm.size))  # a tied model may store a second copy
    account.close([])
    return g.finish(), cache


def _really_tied(checkpoint: Checkpoint, config: DecoderConfig) -> bool:
    """Where both matrices are stored, their values decide, whatever the config says."""
    if not {EMBEDDING, HEAD} <= checkpoint.entries.keys():
        return config.tied
    return equal(checkpoint.entries[EMBEDDING].weight(), checkpoint.entries[HEAD].weight())


def _notes(values: dict[str, Any], config: DecoderConfig, target: Target) -> Iterator[str]:
    if values.get("auto_map"):
        yield f"The checkpoint's own code was not run: this is transformers' {values['model_type']} model."
    rope = config.positions.rope
    if isinstance(rope, LongRope) and rope.short != rope.long:
        if target.context_length > rope.original_length:
            yield f"LongRoPE's long factors always apply; transformers uses them only past {rope.original_length}."
        else:
            yield f"LongRoPE's short factors cover {rope.original_length} tokens; see --context-length for more."
