from __future__ import annotations

import json
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from mobius.exporter.cli.common import json_option

if TYPE_CHECKING:
    from mobius.exporter.memory import Fit
    from mobius.exporter.summary import Summary


@click.command()
@click.argument("model")
@click.argument("out")
@click.option(
    "--features",
    multiple=True,
    metavar="LIST",
    help="paged-attention, decompressed-attention. A comma list; may repeat.",
)
@click.option("--ep", default="cuda", metavar="cuda|cpu", help="Where the package will run.")
@click.option("--dtype", default="auto", metavar="auto|bf16|f16|f32", help="auto is f32 on CPU and 16 bits on CUDA.")
@click.option("--runtime", default="ort-genai", metavar="ort-genai|onnx-genai", help="What will load the package.")
@click.option("--revision", metavar="REV", help="A branch, tag or commit of a Hugging Face id.")
@click.option("--context-length", type=int, metavar="N", help="Longest request in tokens.  [default: the model's]")
@click.option("--yarn", type=float, metavar="FACTOR", help="Stretch the model's context by this factor, with YaRN.")
@click.option("--block-size", type=int, metavar="N", help="Tokens in a cache page.  [default: 256, or 128]")
@click.option("--max-batch-size", type=int, metavar="N", help="Requests served at once.  [default: 128; 16 on CPU]")
@click.option("--quantize", metavar="int4|int8|fp8|none", help="The weights' format.  [default: the checkpoint's]")
@click.option("--kv-cache", metavar="int8|fp8", help="Halve the cache, with scales measured on a built-in text.")
@click.option("--adapter", metavar="DIR", help="Merge this PEFT LoRA adapter into the weights.")
@click.option("--no-mtp", "mtp", flag_value=False, default=True, help="Leave out the head that drafts tokens.")
@click.option("--gpu-memory", metavar="SIZE", help="Size the cache for a GPU with this much free, such as 24GB.")
@click.option("--dry-run", is_flag=True, help="Check the config and the tensor headers, and write nothing.")
@json_option
def export(model: str, out: str, as_json: bool, **options: Any) -> None:
    """Export MODEL, a folder or a Hugging Face id, to the folder OUT."""
    from mobius.exporter import pipeline

    summary = pipeline.export(model, out, progress=True, **options)
    click.echo(json.dumps(asdict(summary), indent=2) if as_json else _describe(summary, out))


def _describe(summary: Summary, out: str) -> str:
    formats = [f"{form} {part}" for part, form in (("weights", summary.quantize), ("cache", summary.kv_cache)) if form]
    kind = ", ".join([*(summary.features or ["dynamic cache"]), summary.ep, summary.dtype, *formats])
    argument = shlex.quote(f"./{out}" if out.startswith("-") else out)
    lines = [
        f"{'Would export' if summary.dry_run else 'Exported'} {summary.model} ({summary.model_type}): {kind}",
        f"  Package  {summary.out} ({summary.size_bytes / 1e6:,.1f} MB)",
        f"  Cache    {summary.cache_bytes_per_token:,} bytes per token; context {summary.context_length:,} tokens",
        *(_describe_fit(summary.gpu_memory) if summary.gpu_memory else []),
        *(f"  Note     {note}" for note in summary.notes),
        "  Next     " + ("run this without --dry-run" if summary.dry_run else f'mobius run {argument} "Hello"'),
    ]
    if summary.ep == "cuda" and not summary.dry_run:
        lines.append(f"           mobius verify {argument}    (on the GPU that will serve it)")
    return "\n".join(lines)


def _describe_fit(fit: Fit) -> list[str]:
    total, budget, weights, working, cache = (
        f"{size / 1e9:.1f}" for size in (fit.total, fit.budget, fit.weights, fit.working, fit.cache)
    )
    requests = ", ".join(f"{count} of {length:,} tokens" for length, count in fit.requests.items())
    return [
        f"  GPU      {total} of {budget} GB: weights {weights}, working memory {working}, cache {cache}",
        f"  Room     {fit.cache_tokens:,} cached tokens; requests at once: {requests}",
    ]
