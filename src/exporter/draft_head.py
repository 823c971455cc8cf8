"""Writes the multi-token prediction head: a second graph, which reads the first one's embedding and output head."""

from pathlib import Path

import onnx_ir as ir

from mobius.exporter import genai_config
from mobius.exporter.genai_config import HEAD_MODEL, MODEL
from mobius.exporter.jsonfile import encode, read_object
from mobius.exporter.runtime.settings import uses_cuda
from mobius.exporter.writer import write_model

FILES = HEAD_MODEL, f"{HEAD_MODEL}.data"


def write_head(head: ir.Model, folder: Path) -> None:
    """`folder` holds the rest of the package. Its config gains the shared tensors, so that GenAI loads them once."""
    stored, shared = ir.load(folder / MODEL).graph.initializers, []
    names = [name for name in head.graph.initializers if name.startswith(("embed_tokens.", "lm_head."))]
    for name in names:
        head.graph.initializers[name].const_value = ir.tensor([0], name=name)  # until the head's own are written
    write_model(head, folder, name=HEAD_MODEL)
    head = ir.load(folder / HEAD_MODEL)
    for name in names:
        head.graph.initializers[name].const_value = tensor = stored[name].const_value
        if isinstance(tensor, ir.ExternalTensor):
            place = {"data_file": str(tensor.location), "offset": str(tensor.offset), "length": str(tensor.length)}
            shared.append({"name": name, **place, "data_type": int(tensor.dtype), "shape": tensor.shape.numpy()})
    ir.save(head, folder / HEAD_MODEL)
    config = read_object(folder / genai_config.FILE)
    if uses_cuda(config):  # GenAI shares tensors only on a device
        for graph in ("decoder", "mtp"):
            config["model"][graph]["shared_initializers"] = shared
        (folder / genai_config.FILE).write_bytes(encode(config))
