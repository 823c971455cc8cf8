"""The commands. Each parses its options, imports what it needs, calls one function and prints."""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mobius.components.errors import MobiusError

if TYPE_CHECKING:
    from mobius.exporter.pipeline import Summary

PACKAGE = click.Path(path_type=Path)


class Commands(click.Group):
    """Reports a `MobiusError` without a traceback, and as JSON too if the command was asked for that."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MobiusError as error:
            for problem in error.problems:
                click.echo(f"Error: {problem}", err=True)
            if ctx.meta.get("json"):
                click.echo(json.dumps({"problems": [asdict(problem) for problem in error.problems]}))
            ctx.exit(error.exit_code)


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    callback=lambda ctx, _, value: ctx.meta.setdefault("json", value),
    help="Print the result as JSON.",
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="mobius-export")
def main() -> None:
    """Export Hugging Face checkpoints to ONNX packages that ONNX Runtime GenAI serves."""


@main.command()
@click.argument("model")
@click.argument("out")
@click.option("--features", multiple=True, metavar="LIST", help="paged-attention. A comma list; may repeat.")
@click.option("--ep", default="cuda", metavar="cuda|cpu", help="Where the package will run.")
@click.option("--dtype", default="auto", metavar="auto|bf16|f16|f32", help="auto is f32 on CPU and 16 bits on CUDA.")
@click.option("--runtime", default="ort-genai", metavar="ort-genai|onnx-genai", help="What will load the package.")
@click.option("--revision", metavar="REV", help="A branch, tag or commit of a Hugging Face id.")
@click.option("--context-length", type=int, metavar="N", help="Longest request in tokens.  [default: the model's]")
@click.option("--yarn", type=float, metavar="FACTOR", help="Stretch the model's context by this factor, with YaRN.")
@click.option("--block-size", type=int, metavar="N", help="Tokens in a cache page.  [default: 256]")
@click.option("--max-batch-size", type=int, metavar="N", help="Requests served at once.  [default: 64; 16 on CPU]")
@click.option("--dry-run", is_flag=True, help="Check the config and the tensor headers, and write nothing.")
@json_option
def export(model: str, out: str, as_json: bool, **options: Any) -> None:
    """Export MODEL, a folder or a Hugging Face id, to the folder OUT."""
    from mobius.exporter import pipeline

    summary = pipeline.export(model, out, progress=True, **options)
    click.echo(json.dumps(asdict(summary), indent=2) if as_json else _describe(summary, out))


def _describe(summary: Summary, out: str) -> str:
    kind = ", ".join([*(summary.features or ["dynamic cache"]), summary.ep, summary.dtype])
    argument = shlex.quote(f"./{out}" if out.startswith("-") else out)
    lines = [
        f"{'Would export' if summary.dry_run else 'Exported'} {summary.model} ({summary.model_type}): {kind}",
        f"  Package  {summary.out} ({summary.size_bytes / 1e6:,.1f} MB)",
        f"  Cache    {summary.cache_bytes_per_token:,} bytes per token; context {summary.context_length:,} tokens",
        *(f"  Note     {note}" for note in summary.notes),
        "  Next     " + ("run this without --dry-run" if summary.dry_run else f'mobius run {argument} "Hello"'),
    ]
    return "\n".join(lines)


@main.command()
@click.argument("out", type=PACKAGE)
@click.argument("prompt", required=False)
@click.option("--max-tokens", type=click.IntRange(min=1), default=2048, help="Longest reply.")
@click.option("--temperature", type=click.FloatRange(0, 100), help="0 is greedy.  [default: the model's]")
def run(out: Path, prompt: str | None, max_tokens: int, temperature: float | None) -> None:
    """Stream a chat reply from the package OUT. With no PROMPT, hold a conversation."""
    from mobius.exporter.runtime.chat import chat

    chat(out, prompt, max_tokens, temperature)
