from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mobius.exporter.cli.common import PACKAGE, json_option, table

if TYPE_CHECKING:
    from mobius.exporter.runtime.verify import Report

_PLACES = {
    "cpu": "on the CPU",
    "cuda": "on the GPU",
    "lowered": "on the CPU in standard ops, for want of a GPU: the CUDA kernels were not checked",
}


@click.command()
@click.argument("out", type=PACKAGE)
@click.option("--model", metavar="MODEL", help="A folder or a Hugging Face id.  [default: the one in mobius.json]")
@json_option
def verify(out: Path, model: str | None, as_json: bool) -> None:
    """Compare the package OUT with transformers on its source. Exits with 1 on a mismatch."""
    from mobius.exporter.runtime import verify

    with redirect_stdout(sys.stderr):  # ONNX Runtime prints its warnings
        report = verify.verify(out, model)
    click.echo(json.dumps(asdict(report), indent=2) if as_json else _describe(report))
    if not report.passed:
        sys.exit(1)


def _describe(report: Report) -> str:
    rows = [["Check", "Result", "Found", "Bound", "Detail"]]
    for check in report.checks:
        figures = ["", ""]
        if check.bound is not None:
            figures = ["NaN" if check.value is None else f"{check.value:.3g}", f"{check.bound:.3g}"]
        rows.append([check.name, "ok" if check.passed else "MISMATCH", *figures, check.detail])
    source = report.model + (f" at {report.revision[:12]}" if report.revision else "")
    verdict = f"{report.package} {'matches' if report.passed else 'does NOT match'} {source}."
    return f"{table(rows)}\n\n{verdict}\nThe {report.dtype} package ran {_PLACES[report.ran_on]}."
