"""What the commands share: arguments, tables and the reporting of errors."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mobius.components.errors import MobiusError, Problem, Refused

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

no_draft_option = click.option("--no-draft", is_flag=True, help="Decode one token a step: no prompt lookup, no MTP.")
draft_option = click.option("--draft", type=PACKAGE, metavar="OUT2", help="A smaller, dynamic package to draft with.")


def drafting(draft: Path | None, no_draft: bool) -> bool | Path:
    if draft and no_draft:
        raise Refused(Problem("--draft and --no-draft contradict each other.", "Pass one of them."))
    return draft or not no_draft


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
