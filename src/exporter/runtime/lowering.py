"""A finished CUDA package, made to run on a CPU so that it can be checked. Export never uses this."""

import shutil
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mobius.components.dtypes import DType
from mobius.components.errors import Problem, Refused
from mobius.components.graph import CONTRIB, Graph, Value
from mobius.components.initializer import IR_TYPES
from mobius.components.tensors import Weight, cast
from mobius.exporter import draft_head, genai_config
from mobius.exporter.genai_config import HEAD_MODEL
from mobius.exporter.jsonfile import encode
from mobius.exporter.runtime.session import bytes_per_token
from mobius.exporter.runtime.settings import paged_settings, read_config
from mobius.exporter.writer import DATA, weight_sizes, write_model

_DTYPES = {ir_type: dtype for dtype, ir_type in IR_TYPES.items()}
_FLOATS = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16, ir.DataType.FLOAT)


def lower_package(package: Path, folder: Path) -> None:
    """Write into `folder` the same graph and weights, widened to f32, with each CUDA-only op spelled in CPU ops."""
    model = _lower(ir.load(package / genai_config.MODEL).graph)
    head = _lower(ir.load(package / HEAD_MODEL).graph) if "mtp" in (config := read_config(package))["model"] else None
    weights = (weight_sizes(head) if head else {}) | weight_sizes(model)
    size, free = sum(weights.values()), shutil.disk_usage(folder).free
    if size > free:
        cause = f"The package's CPU copy needs {size / 1e6:,.0f} MB, and {folder.parent} has {free / 1e6:,.0f} MB free."
        raise Refused(Problem(cause, "Free some space, or set TMPDIR to a folder on another disk."))
    for path in package.iterdir():
        if path.is_file() and path.name not in (genai_config.MODEL, DATA, *draft_head.FILES):
            shutil.copyfile(path, folder / path.name)
    write_model(model, folder)

    decoder = config["model"]["decoder"]
    decoder["session_options"] = dict(genai_config.CPU_SESSION)
    for graph in (decoder, config["model"].get("mtp", {})):
        graph.pop("shared_initializers", None)
    if batching := paged_settings(config):
        widths = bytes_per_token(model), bytes_per_token(head) if head else 0
        batching.pop("gpu_utilization_factor", None)
        batching.update(genai_config.cpu_pool(config["model"]["context_length"], batching["block_size"], *widths))
    (folder / genai_config.FILE).write_bytes(encode(config))
    if head:
        draft_head.write_head(head, folder)


def _lower(graph: ir.Graph) -> ir.Model:
    _keep_windows(graph)
    g = Graph(_NoTensors(), DType.F32, cuda=False)
    new: dict[Value | None, Any] = {None: None}
    for value in graph.inputs:
        new[value] = g.input(str(value.name), *_interface(value))
    for name, value in graph.initializers.items():
        assert value.const_value is not None
        new[value] = _widen(g, name, value.const_value)
    for node in graph:
        inputs = [new[value] for value in node.inputs]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if node.op_type == "Cast" and attributes["to"] in _FLOATS:
            attributes["to"] = ir.DataType.FLOAT
        emit = getattr(g.contrib if node.domain == CONTRIB else g.op, node.op_type)
        results = emit(*inputs, outputs=[bool(value.name) for value in node.outputs], **attributes)
        named = [value for value in node.outputs if value.name]
        new.update(zip(named, results if isinstance(results, tuple) else [results], strict=True))
    for value in graph.outputs:
        g.output(str(value.name), new[value], *_interface(value))
    return g.finish()


def _keep_windows(graph: ir.Graph) -> None:
    """Where a layer has two attention nodes, give every step to the one with the window.

    The other writes to pools that it does not output, which no CPU op can do.
    """
    for inside in [node for node in graph if node.op_type == "PagedAttention" and len(node.outputs) == 1]:
        [joined] = inside.successors()
        _, windowed = joined.predecessors()
        windowed.replace_input_with(0, inside.predecessors()[0].inputs[0])
        joined.outputs[0].replace_all_uses_with(windowed.outputs[0])
        graph.remove([inside, joined], safe=True)


def _interface(value: Value) -> tuple[str, list[int | str]]:
    assert value.dtype is not None and value.shape is not None
    dtype = DType.F32 if value.dtype.is_floating_point() else value.dtype.name.lower()
    return dtype, [size if isinstance(size, int) else str(size.value) for size in value.shape]


def _widen(g: Graph, name: str, tensor: ir.TensorProtocol) -> Value:
    if tensor.dtype not in _DTYPES or not tensor.shape.rank():
        return g.constant(tensor.numpy().tolist(), DType.F32 if tensor.dtype in _FLOATS else tensor.dtype.name.lower())
    shape = tuple(tensor.shape.numpy())
    stored = Weight(name, shape, _DTYPES[tensor.dtype], lambda *tile: tensor.numpy().reshape(-1, shape[-1])[tile])
    return g.store(name, cast(stored, DType.F32) if tensor.dtype in _FLOATS else stored)


class _NoTensors:
    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        raise KeyError(name)
