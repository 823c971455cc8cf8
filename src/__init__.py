"""Export Hugging Face checkpoints to ONNX packages that ONNX Runtime GenAI serves."""

import os
from typing import TYPE_CHECKING, Any

from mobius.components.errors import MobiusError, Problem, Refused

if TYPE_CHECKING:
    from mobius.exporter.pipeline import export
    from mobius.exporter.summary import Summary

__all__ = ["MobiusError", "Problem", "Refused", "Summary", "export"]

# ONNX Runtime reads this when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Load the pipeline on first use, so that `mobius --help` does not wait for numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'mobius' has no attribute {name!r}")
    from mobius.exporter import pipeline

    return getattr(pipeline, name)
