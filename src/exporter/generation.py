"""When generation stops, and how it samples by default."""

from dataclasses import dataclass
from typing import Any

from mobius.exporter.source import Source
from mobius.exporter.tokenizer import TokenizerFiles

FILE = "generation_config.json"


@dataclass(frozen=True)
class Generation:
    token_ids: dict[str, Any]  # for genai_config.json's model section
    search: dict[str, Any]


def parse_generation(source: Source, config: dict[str, Any], tokenizer: TokenizerFiles, vocabulary: int) -> Generation:
    source.fetch([FILE])
    settings = source.optional_json(FILE)
    found = [values.get("eos_token_id") for values in (settings, config)]
    eos = list(dict.fromkeys(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids])))
    defaults = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
    search = {key: settings.get(key, default) for key, default in defaults.items()}
    return Generation({"eos_token_id": eos, "pad_token_id": eos[0]}, search)
