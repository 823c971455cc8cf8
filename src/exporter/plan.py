"""Everything up to the graph, which is all that a dry run does. Nothing here writes a file or reads a weight."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mobius.components.cache import Cache, Narrowing
from mobius.components.dtypes import Array
from mobius.components.errors import Refused
from mobius.exporter import genai_config, manifest
from mobius.exporter.checkpoint import Checkpoint
from mobius.exporter.generation import Generation, parse_generation
from mobius.exporter.jsonfile import encode
from mobius.exporter.lora import Adapter
from mobius.exporter.memory import Fit, default_batch, fit
from mobius.exporter.options import Options, default_block
from mobius.exporter.preflight import preflight
from mobius.exporter.prequantized import parse_scheme
from mobius.exporter.publish import destination_problems
from mobius.exporter.source import Source
from mobius.exporter.tokenizer import TokenizerFiles, prepare_tokenizer, tokenizer_source
from mobius.exporter.weights import Weights
from mobius.tasks.config import DecoderConfig
from mobius.tasks.decoder import DRAFT_HEAD, HEAD, build_decoder, build_draft_head
from mobius.tasks.task import Target

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Package:
    """A package whose weights are still lazy."""

    graph: ir.Model
    draft_head: ir.Model | None
    cache: Cache
    files: dict[str, bytes]  # all but the graphs and their data
    weights: dict[str, int]  # the bytes of each
    memory: Fit | None
    ranges: list[Array]  # for an 8-bit cache, to be filled before the graph is written

    @property
    def size(self) -> int:
        return sum(self.weights.values()) + sum(map(len, self.files.values()))

    @property
    def wide_share(self) -> float:
        """Of the layers' bytes, the share in matrices that are not quantized."""
        layers = {name: size for name, size in self.weights.items() if name.startswith("layers.")}
        wide = (size for name, size in layers.items() if name.endswith((".weight", ".gate_up", ".down")))
        return sum(wide) / sum(layers.values())

    @property
    def quantized(self) -> bool:
        return any(name.endswith(".codes") for name in self.weights)


@dataclass(frozen=True)
class Plan:
    source: Source
    values: dict[str, Any]  # config.json
    config: DecoderConfig
    target: Target
    weights: Weights
    tokenizer: TokenizerFiles
    generation: Generation

    @staticmethod
    def make(source: Source, lora: Source | None, out: Path, options: Options) -> Plan:
        values, problems = source.config(), list(destination_problems(out, source.folder))
        scheme = adapter = None
        try:
            scheme = parse_scheme(values, source)
        except Refused as refusal:
            problems += refusal.problems
        try:
            adapter = Adapter(lora) if lora else None
        except Refused as refusal:
            problems += refusal.problems
        if lora:
            problems += destination_problems(out, lora.folder)
        config = preflight(values, options, problems, prequantized=scheme is not None)
        weights = Weights(Checkpoint(source), scheme, adapter, config.tied)
        target = options.target(config.positions.default_length, weights.checkpoint.dtype, scheme is not None)
        if options.block_size is None:
            target = replace(target, block_size=default_block(target, config))
        if options.max_batch_size is None:
            target = replace(target, max_batch_size=default_batch(target, config))
        if not (target.mtp and target.paged and _has_one_layer_head(weights.checkpoint)):
            config = replace(config, draft_layer=None)
        tokenizer = prepare_tokenizer(tokenizer_source(source, lora), config.vocabulary, values)
        generation = parse_generation(source, values, tokenizer, config.vocabulary)
        return Plan(source, values, config, target, weights, tokenizer, generation)

    def build(self) -> Package:
        """Building the graph checks every tensor's header."""
        from mobius.components.graph import Graph  # loads onnxscript, which a refusal from the config must not wait for
        from mobius.exporter import draft_head
        from mobius.exporter.writer import DATA, weight_sizes

        config, target, ledger = self.config, self.target, self.weights.open()
        ranges: list[Array] = []
        g = Graph(ledger, target.dtype, target.cuda, target.quantize)
        narrowing = Narrowing(target.kv_cache, ranges.__getitem__) if target.kv_cache else None
        cache = build_decoder(g, config, target, narrowing)
        graph, head = g.finish(), None
        if config.draft_layer:
            g = Graph(ledger, target.dtype, target.cuda, target.quantize)
            build_draft_head(g, config, config.draft_layer, target)
            head = g.finish()
        if HEAD in ledger:
            ledger.take(HEAD, (config.vocabulary, config.norm.size))  # a tied model may store a second copy
        ledger.close([f"{re.escape(prefix)}\\..*" for prefix in self.left_out])

        sizes = (weight_sizes(head) if head else {}) | weight_sizes(graph)
        memory = fit(target.gpu_memory, list(sizes.values()), config, target, cache) if target.gpu_memory else None
        settings = genai_config.genai_config(config, target, cache, self.generation, memory)
        files = {**self.tokenizer.files, genai_config.FILE: encode(settings)}
        lora = self.weights.adapter.source if self.weights.adapter else None
        names = [genai_config.MODEL, DATA, *(draft_head.FILES if head else ()), *files]
        record = manifest.manifest(self.source, self.values["model_type"], lora, target, names)
        files[manifest.FILE] = encode(record)
        return Package(graph, head, cache, files, sizes, memory, ranges)

    @property
    def left_out(self) -> list[str]:
        """The prefixes of the checkpoint's tensors that the package knowingly does without."""
        config, names = self.config, self.weights.checkpoint.entries
        extra = (f"layers.{len(config.layers) + i}" for i in range(config.prediction_layers))
        # Only a prediction layer has this tensor. Any other layer past the last means that config.json is wrong.
        layers = [layer for layer in extra if f"{layer}.eh_proj.weight" in names]
        spare = (root for root in config.attachments if root != DRAFT_HEAD or not config.draft_layer)
        return [*layers, *(root for root in spare if any(name.partition(".")[0] == root for name in names))]


def _has_one_layer_head(checkpoint: Checkpoint) -> bool:
    """GenAI runs a head of one layer, which takes the model's embedding."""
    names = [name for name in checkpoint.entries if name.startswith(f"{DRAFT_HEAD}.")]
    return bool(names) and not any(re.search(r"\.layers\.[1-9]|\.embed_tokens\.", name) for name in names)
