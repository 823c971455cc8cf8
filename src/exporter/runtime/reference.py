"""A source checkpoint as transformers sees it."""

import codecs
import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from mobius.components.dtypes import Array, DType
from mobius.components.errors import Problem, Refused
from mobius.components.tensors import Weight
from mobius.exporter.checkpoint import Checkpoint
from mobius.exporter.generation import FILE as GENERATION
from mobius.exporter.jsonfile import encode
from mobius.exporter.lora import Adapter
from mobius.exporter.prequantized import parse_scheme
from mobius.exporter.runtime.rounding import TORCH_TYPES, Rounding
from mobius.exporter.source import CONFIG, Source
from mobius.exporter.template import OLD_FILE
from mobius.exporter.tokenizer import tokenizer_source
from mobius.exporter.weights import Weights
from mobius.tasks import TASKS
from mobius.tasks.decoder import DRAFT_HEAD, VISION
from mobius.tasks.positions import with_yarn

_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"),
]
OTHER_SOURCE = "Pass the checkpoint that the package was exported from with --model."


class Reference:
    """transformers is shown a copy of the settings and is handed the tensors, so it meets no code and no pickle."""

    def __init__(self, source: Source, yarn: float | None, context_length: int, adapter: Source | None = None) -> None:
        values = source.config()
        if values.get("model_type") not in TASKS:
            raise Refused(Problem(f"{source.name} is not a checkpoint that mobius exports.", OTHER_SOURCE))
        scheme = parse_scheme(values, source)
        values = {key: value for key, value in values.items() if not re.match("quantization|compression_config", key)}
        self._source, self._checkpoint = source, Checkpoint(source)
        source.fetch([GENERATION, *self._checkpoint.shards])
        holders = {GENERATION: source} | dict.fromkeys(_FILES, words := tokenizer_source(source, adapter))
        words.fetch(_FILES)
        with tempfile.TemporaryDirectory(prefix="mobius-verify-") as name:
            folder = Path(name)
            for file in (file for file, holder in holders.items() if holder.has(file)):
                data = (holders[file].folder / file).read_bytes().removeprefix(codecs.BOM_UTF8)
                (folder / file).write_bytes(json.dumps(json.loads(data)).encode() if file.endswith(".json") else data)
            self.config = _load_config(folder, values)
            if yarn:
                task = TASKS[values["model_type"]]
                text = with_yarn(task.text_values(values), yarn, task.yarn_base(self.config.max_position_embeddings))
                self.config = _load_config(folder, values | {"text_config": text} if task.nested else text)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            generation = transformers.GenerationConfig.from_pretrained(
                folder, GENERATION if source.has(GENERATION) else CONFIG
            )
        if not self.tokenizer.encode("a", add_special_tokens=False):  # it makes an empty one from files that it ignores
            cause = f"transformers finds no vocabulary in {words.name}."
            raise Refused(Problem(cause, "Put the model's tokenizer.json there."))
        if not self.tokenizer.chat_template:  # in transformers, only a model's processor reads this file
            self.tokenizer.chat_template = words.optional_json(OLD_FILE).get("chat_template")
        rope = self.config.rope_parameters
        if rope["rope_type"] == "longrope" and context_length > rope["original_max_position_embeddings"]:
            rope["short_factor"] = rope["long_factor"]  # a package has one table, where transformers switches
        self.stops = self._ids(generation.eos_token_id)  # where generate() stops
        self.ends = self.stops | self._ids(self.config.eos_token_id) | self._ids(self.tokenizer.eos_token_id)
        self.has_experts = any(".experts." in name for name in self._checkpoint.entries)
        tied = self.config.tie_word_embeddings
        self._weights = Weights(self._checkpoint, scheme, Adapter(adapter) if adapter else None, tied)
        # The steps that transformers is not left to do, and that a comparison with it therefore does not check.
        self.own_steps = tuple(step for step, taken in (("unpacking", scheme), ("merging", adapter)) if taken)

    @torch.no_grad()
    def logits(
        self, sequences: Sequence[Sequence[int]], rows: int, dtype: DType, rounding: Rounding | None = None
    ) -> Array:
        """The last `rows` logits of each sequence in turn, computed on the CPU in `dtype` and returned as f32."""
        model = self._load(dtype)
        if rounding:
            rounding.round_weights(model)
        with rounding or nullcontext():
            found = [model(torch.tensor([x]), use_cache=False, logits_to_keep=rows).logits[0] for x in sequences]
        return torch.cat(found).float().numpy()

    def _ids(self, ids: Any) -> set[int]:
        """transformers gives one id, a list of them or None."""
        return {i for i in (ids if isinstance(ids, list) else [ids]) if i in range(self.config.vocab_size)}

    def _stored_tensors(self) -> dict[str, torch.Tensor]:
        entries = self._checkpoint.entries
        shards = {path: load_file(path) for path in {entry.path for entry in entries.values()}}
        return {
            name if name.startswith("lm_head.") else f"model.{name}": shards[entry.path][entry.name]
            for name, entry in entries.items()
            if not name.startswith((f"{DRAFT_HEAD}.", f"{VISION}."))
        }

    def _made_tensors(self, family: Any, dtype: DType) -> dict[str, torch.Tensor]:
        """Each tensor that transformers wants, unpacked and merged as for an export."""
        with torch.device("meta"):
            shapes = {name: tuple(x.shape) for name, x in family(self.config).state_dict().items()}
        ledger = self._weights.open()
        parts: dict[str, list[Weight]] = {}
        for name, shape in shapes.items():
            if (short := name.removeprefix("model.")) in ledger:
                parts[name] = [ledger.take(short, shape)]
            elif ".experts." in name:  # transformers stacks the experts
                scope, _, stack = short.rpartition(".")
                kinds = stack.split("_")[:-1]
                names = [f"{scope}.{i}.{kind}_proj.weight" for i in range(shape[0]) for kind in kinds]
                parts[name] = [ledger.take(x, (shape[1] // len(kinds), shape[2])) for x in names]
        ledger.close([".*"])
        return {name: _joined(weights, dtype).view(shapes[name]) for name, weights in parts.items()}

    def _load(self, dtype: DType) -> Any:
        transformers.logging.disable_progress_bar()
        family: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        model, found = family.from_pretrained(
            None,
            config=self.config,
            state_dict=self._made_tensors(family, dtype) if self.own_steps else self._stored_tensors(),
            dtype=TORCH_TYPES[dtype],
            attn_implementation="sdpa",  # config.json could name a kernel to download
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if unset := sorted({*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}):
            cause = f"{self._source.name} has no tensor that fits {unset[0]}, which transformers would fill at random."
            raise Refused(Problem(cause, OTHER_SOURCE))
        return model.eval()


def _joined(weights: list[Weight], dtype: DType) -> torch.Tensor:
    """Vectors stay in f32, which transformers keeps for a router's bias."""
    strips = (torch.from_numpy(strip.astype(np.float32)) for weight in weights for strip in weight.strips())
    return torch.cat([x.to(TORCH_TYPES[dtype]) if len(weights[0].shape) > 1 else x for x in strips])


def _load_config(folder: Path, values: dict[str, Any]) -> Any:
    (folder / CONFIG).write_bytes(encode(values))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = config.get_text_config()
    text.tie_word_embeddings = text.tie_word_embeddings or config.tie_word_embeddings
    return text
