"""A source checkpoint as transformers sees it. This is the only module that uses torch."""

import codecs
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from mobius.components.dtypes import Array, DType
from mobius.components.errors import Problem, Refused
from mobius.exporter.checkpoint import Checkpoint
from mobius.exporter.jsonfile import encode
from mobius.exporter.source import CONFIG, Source
from mobius.tasks import TASKS
from mobius.tasks.positions import with_yarn

_GENERATION = "generation_config.json"
_FILES = [
    *(_GENERATION, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"),
]
_DTYPES = {DType.F32: torch.float32, DType.F16: torch.float16, DType.BF16: torch.bfloat16}
OTHER_SOURCE = "Pass the checkpoint that the package was exported from with --model."


class Reference:
    """transformers is shown a copy of the settings and is handed the tensors, so it meets no code and no pickle."""

    def __init__(self, source: Source, yarn: float | None, context_length: int) -> None:
        values = source.config()
        if values.get("model_type") not in TASKS or values.get("quantization_config"):
            raise Refused(Problem(f"{source.name} is not a checkpoint that mobius exports.", OTHER_SOURCE))
        self._source, self._checkpoint = source, Checkpoint(source)
        source.fetch([*_FILES, *self._checkpoint.shards])
        with tempfile.TemporaryDirectory(prefix="mobius-verify-") as name:
            folder = Path(name)
            for file in filter(source.has, _FILES):
                data = (source.folder / file).read_bytes().removeprefix(codecs.BOM_UTF8)
                (folder / file).write_bytes(json.dumps(json.loads(data)).encode() if file.endswith(".json") else data)
            self.config = _load_config(folder, values)
            if yarn:
                base = TASKS[values["model_type"]].yarn_base(self.config.max_position_embeddings)
                self.config = _load_config(folder, with_yarn(values, yarn, base))
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            generation = transformers.GenerationConfig.from_pretrained(
                folder, _GENERATION if source.has(_GENERATION) else CONFIG
            )
        rope = self.config.rope_parameters
        if rope["rope_type"] == "longrope" and context_length > rope["original_max_position_embeddings"]:
            rope["short_factor"] = rope["long_factor"]  # a package has one table, where transformers switches
        self.stops = self._ids(generation.eos_token_id)  # where generate() stops
        self.ends = self.stops | self._ids(self.config.eos_token_id) | self._ids(self.tokenizer.eos_token_id)
        self.has_experts = any(".experts." in name for name in self._checkpoint.entries)

    @torch.no_grad()
    def logits(self, sequences: Sequence[Sequence[int]], rows: int, dtype: DType) -> Array:
        """The last `rows` logits of each sequence in turn, computed on the CPU in `dtype` and returned as f32."""
        model = self._load(dtype)
        found = [model(torch.tensor([x]), use_cache=False, logits_to_keep=rows).logits[0] for x in sequences]
        return torch.cat(found).float().numpy()

    def _ids(self, ids: Any) -> set[int]:
        """transformers gives one id, a list of them or None."""
        return {i for i in (ids if isinstance(ids, list) else [ids]) if i in range(self.config.vocab_size)}

    def _load(self, dtype: DType) -> Any:
        entries = self._checkpoint.entries
        shards = {path: load_file(path) for path in {entry.path for entry in entries.values()}}
        tensors = {
            name if name.startswith("lm_head.") else f"model.{name}": shards[entry.path][entry.name]
            for name, entry in entries.items()
        }
        transformers.logging.disable_progress_bar()
        family: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        model, found = family.from_pretrained(
            None,
            config=self.config,
            state_dict=tensors,
            dtype=_DTYPES[dtype],
            attn_implementation="sdpa",  # config.json could name a kernel to download
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if unset := sorted({*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}):
            cause = f"{self._source.name} has no tensor that fits {unset[0]}, which transformers would fill at random."
            raise Refused(Problem(cause, OTHER_SOURCE))
        return model.eval()


def _load_config(folder: Path, values: dict[str, Any]) -> Any:
    (folder / CONFIG).write_bytes(encode(values))
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
