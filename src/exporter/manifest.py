"""mobius.json: where a package came from, and which files belong to it."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mobius.components.errors import Problem, Refused
from mobius.exporter.jsonfile import read_object
from mobius.exporter.source import Source
from mobius.tasks.task import Target

FILE = "mobius.json"
FORMAT_VERSION = 1


def manifest(
    source: Source, model_type: str, adapter: Source | None, target: Target, files: list[str]
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "source": {"model": source.name, "revision": source.commit, "model_type": model_type},
        "adapter": adapter and {"model": adapter.name, "revision": adapter.commit},
        "options": asdict(target),
        "versions": {name: version(name) for name in ("mobius-export", "onnx", "onnx-ir", "onnxscript")},
        "files": sorted([*files, FILE]),
    }


def read_manifest(package: Path) -> dict[str, Any]:
    if not (package / FILE).is_file():
        raise Refused(Problem(f"{package} has no {FILE}.", "Pass a folder that `mobius export` wrote."))
    values = read_object(package / FILE)
    match values:
        case {"format_version": number, "versions": {"mobius-export": _}, "files": list()} if number == FORMAT_VERSION:
            return values
    cause = f"{package / FILE} is not a record of format version {FORMAT_VERSION}, the one that this mobius reads."
    raise Refused(Problem(cause, "Upgrade mobius, or export the model again to another folder."))
