"""The commands, one to a module. Each parses its options, imports what it needs, calls one function and prints."""

import atexit
import gc

import click

from mobius.exporter.cli import bench, export, run, serve, verify
from mobius.exporter.cli.common import Commands


@click.group(
    cls=Commands,
    commands=[export.export, run.run, verify.verify, serve.serve, bench.bench],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="mobius-export")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Export Hugging Face checkpoints to ONNX packages that ONNX Runtime GenAI serves."""
    if ctx.invoked_subcommand == "export":
        # Modules, the tokenizer and the graph are many objects and no garbage, during the export or at its end.
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
