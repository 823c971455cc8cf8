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
    "lowered": "on the CPU, for want of a GPU: the CUDA kernels were not checked",
}


@click.command()
@click.argument("out", type=PACKAGE)
@click.option("--model", metavar="MODEL", help="A folder or a Hugging Face id.  [default: the one in mobius.json]")
@click.option("--adapter", metavar="DIR", help="A PEFT LoRA adapter for MODEL.  [default: the one in mobius.json]")
@json_option
def verify(out: Path, model: str | None, adapter: str | None, as_json: bool) -> None:
    """Compare the package OUT with transformers on its source. Exits with 1 on a mismatch."""
    from mobius.exporter.runtime import verify

    with redirect_stdout(sys.stderr):  # ONNX Runtime prints its warnings
        report = verify.verify(out, model, adapter)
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
    source += f" with the adapter {report.adapter}" if report.adapter else ""
    verdict = f"{report.package} {'matches' if report.passed else 'does NOT match'} {source}."
    lines = [table(rows), "", verdict, f"The {report.dtype} package ran {_PLACES[report.ran_on]}."]
    formats = {"weights": report.quantize, "cache": report.kv_cache}
    if rounded := [f"{kind} {part}" for part, kind in formats.items() if kind not in (None, "stored")]:
        lines.append(f"The bounds allow for its {' and '.join(rounded)}.")
    if report.unchecked:
        lines.append(
            f"Not checked: mobius's own {' and '.join(report.unchecked)}, which gave transformers its weights."
        )
    return "\n".join(lines)
