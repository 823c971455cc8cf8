"""What a package's genai_config.json says, whichever exporter wrote it."""

from pathlib import Path
from typing import Any

from mobius.components.errors import Problem, Refused
from mobius.exporter import genai_config
from mobius.exporter.jsonfile import read_object


def read_config(package: Path) -> dict[str, Any]:
    if not (package / genai_config.FILE).is_file():
        raise Refused(Problem(f"{package} has no {genai_config.FILE}.", "Pass a folder that `mobius export` wrote."))
    match config := read_object(package / genai_config.FILE):
        case {"model": {"decoder": dict(), "context_length": int(), "vocab_size": int()}}:
            return config
    raise Refused(Problem(f"{package / genai_config.FILE} describes no decoder.", "Export the model again."))


def paged_settings(config: dict[str, Any]) -> dict[str, Any] | None:
    """The Engine's settings for a paged package, or None for a dynamic one."""
    settings: dict[str, Any] | None = config.get("engine", {}).get("dynamic_batching")
    return settings


def block_size(config: dict[str, Any]) -> int:
    """GenAI's default where none is set. A dynamic cache has no pages, and is counted in blocks of that size."""
    return int((paged_settings(config) or {}).get("block_size", 256))


def is_recurrent(config: dict[str, Any]) -> bool:
    return "past_recurrent_names" in config["model"]["decoder"].get("inputs", {})


def uses_cuda(config: dict[str, Any]) -> bool:
    providers = config["model"]["decoder"].get("session_options", {}).get("provider_options", [])
    return any(name.lower() == "cuda" for provider in providers for name in provider)
