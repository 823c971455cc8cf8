from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from mobius.components.errors import Problem, Refused
from mobius.exporter.cli.common import PACKAGE, draft_option, drafting, json_option, no_draft_option, table

if TYPE_CHECKING:
    from mobius.exporter.runtime.bench import Report


def counts(text: str) -> list[int]:
    """A comma list of positive numbers."""
    numbers = [int(part) for part in text.split(",")]
    if not all(0 < number <= 1 << 20 for number in numbers):
        raise ValueError(f"each number in {text} must be from 1 to {1 << 20:,}")
    return numbers


@click.command()
@click.argument("packages", metavar="OUT...", nargs=-1, required=True, type=PACKAGE)
@click.option("--concurrency", type=counts, default="1,16", metavar="LIST", help="Requests at once.")
@click.option("--prompt-tokens", type=counts, default="128,512", metavar="LIST", help="Prompt lengths.")
@click.option(
    "--prompts",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help='Your own prompts, in place of random ones: {"prompts": ["...", ...]}. Only these get drafts.',
)
@click.option(
    "--new-tokens", type=click.IntRange(min=2), default=64, help="Length of a reply; with --prompts, the most."
)
@click.option("--repeats", type=click.IntRange(min=1), default=1, help="Warm runs, of which the median is shown.")
@draft_option
@no_draft_option
@json_option
def bench(
    packages: tuple[Path, ...],
    concurrency: list[int],
    prompt_tokens: list[int],
    prompts: Path | None,
    new_tokens: int,
    repeats: int,
    draft: Path | None,
    no_draft: bool,
    as_json: bool,
) -> None:
    """Time GenAI packages, from mobius or not, side by side."""
    from mobius.exporter.runtime.bench import Load, bench, read_prompts

    if prompts and click.get_current_context().get_parameter_source("prompt_tokens") != ParameterSource.DEFAULT:
        raise Refused(Problem("--prompt-tokens is the length of random prompts.", "Leave it out with --prompts."))
    lengths = [None] if prompts else prompt_tokens
    loads = [Load(count, length, new_tokens) for count in concurrency for length in lengths]
    reports = bench(packages, loads, repeats, drafting(draft, no_draft), read_prompts(prompts) if prompts else ())
    click.echo(json.dumps([asdict(report) for report in reports], indent=2) if as_json else describe(reports))


def describe(reports: list[Report]) -> str:
    header = ["Requests", "Prompt", "Package", "First token, ms", "Step, ms", "Tokens/s", "From drafts"]
    costs = [[x.package, x.device, f"{x.load_seconds:.1f}", f"{x.peak_memory_bytes / 1e6:,.0f}"] for x in reports]
    timings = table([header, *_rows(reports)])
    note = "Each figure is cold / warm."
    if any(result.load.prompt_tokens for result in reports[0].results):
        note += " Random prompts get no drafts; to measure those, pass your own with --prompts."
    return f"{timings}\n{note}\n\n{table([['Package', 'Device', 'Load, s', 'Peak MB'], *costs])}"


def _rows(reports: list[Report]) -> Iterator[list[str]]:
    for results in zip(*(report.results for report in reports), strict=True):
        for report, result in zip(reports, results, strict=True):
            cells = [f"skipped: {result.skipped}", "", "", ""]
            if (cold := result.cold) and (warm := result.warm):
                cells = [
                    f"{cold.first_token_ms:,.1f} / {warm.first_token_ms:,.1f}",
                    f"{cold.step_ms:,.2f} / {warm.step_ms:,.2f}",
                    f"{cold.tokens_per_second:,.0f} / {warm.tokens_per_second:,.0f}",
                    f"{cold.drafted:.0%} / {warm.drafted:.0%}",
                ]
            yield [str(result.load.concurrency), str(result.load.prompt_tokens or "own"), report.package, *cells]
