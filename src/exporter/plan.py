"""Everything up to the graph, which is all that a dry run does. Nothing here writes a file or reads a weight."""

from __future__ import annotations

import re
from dataclasses import dataclass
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
from mobius.exporter.memory import Fit, fit
from mobius.exporter.options import Options
from mobius.exporter.preflight import preflight
from mobius.exporter.prequantized import parse_scheme
from mobius.exporter.publish import destination_problems
from mobius.exporter.source import Source
from mobius.exporter.tokenizer import TokenizerFiles, prepare_tokenizer, tokenizer_source
from mobius.exporter.weights import Weights
from mobius.tasks.config import DecoderConfig
from mobius.tasks.decoder import HEAD, build_decoder
from mobius.tasks.task import Target

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Package:
    """A package whose weights are still lazy."""

    graph: ir.Model
    cache: Cache
    files: dict[str, bytes]  # all but the graph's two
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
        tokenizer = prepare_tokenizer(tokenizer_source(source, lora), config.vocabulary, values)
        generation = parse_generation(source, values, tokenizer, config.vocabulary)
        return Plan(source, values, config, target, weights, tokenizer, generation)

    def build(self) -> Package:
        """Building the graph checks every tensor's header."""
        from mobius.components.graph import Graph  # loads onnxscript, which a refusal from the config must not wait for
        from mobius.exporter.writer import DATA, weight_sizes

        config, target, ledger = self.config, self.target, self.weights.open()
        ranges: list[Array] = []
        g = Graph(ledger, target.dtype, target.cuda, target.quantize)
        narrowing = Narrowing(target.kv_cache, ranges.__getitem__) if target.kv_cache else None
        cache = build_decoder(g, config, target, narrowing)
        if HEAD in ledger:
            ledger.take(HEAD, (config.vocabulary, config.norm.size))  # a tied model may store a second copy
        extra = (f"layers.{len(config.layers) + i}." for i in range(config.prediction_layers))
        # Only a prediction layer has this tensor. Any other layer past the last means that config.json is wrong.
        ledger.close([f"{re.escape(layer)}.*" for layer in extra if f"{layer}eh_proj.weight" in ledger])
        graph = g.finish()

        sizes = weight_sizes(graph)
        memory = fit(target.gpu_memory, list(sizes.values()), config, target, cache) if target.gpu_memory else None
        settings = genai_config.genai_config(config, target, cache, self.generation, memory)
        files = {**self.tokenizer.files, genai_config.FILE: encode(settings)}
        lora = self.weights.adapter.source if self.weights.adapter else None
        names = [genai_config.MODEL, DATA, *files]
        record = manifest.manifest(self.source, self.values["model_type"], lora, target, names)
        files[manifest.FILE] = encode(record)
        return Package(graph, cache, files, sizes, memory, ranges)
