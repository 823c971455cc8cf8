"""What transformers makes of a tokenizer's class. Several classes keep only the vocabulary and the merges of
tokenizer.json, and bring their own way to split text.
"""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN = {
    "Qwen2Tokenizer": _QWEN_WORDS % (r"\p{L}", r"\p{L}"),
    "Qwen3_5Tokenizer": _QWEN_WORDS % (r"[\p{L}\p{M}]", r"\p{L}\p{M}"),
}
BYTE_LEVEL_CLASSES = (*_QWEN, "GPT2Tokenizer")

# For these model types, transformers disregards the class that the files name. "" takes tokenizer.json as it is.
_FORCED = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("glm4_moe_lite", "minicpm3", "mistral", "phi3"), ""),
}
_WHEN_UNNAMED = {
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
}


@dataclass(frozen=True)
class TokenizerClass:
    steps: Json  # replaces these parts of tokenizer.json
    model: Json | None  # the BPE options, where the class sets them
    special: dict[str, str]  # where the config leaves them out


def class_name(model_config: Json, config: Json, tokenizer: Json) -> str:
    model_type = str(model_config.get("model_type"))
    named = str(config.get("tokenizer_class") or model_config.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type in _FORCED and not (named and config.get("auto_map")):
        return _FORCED[model_type]
    if named == "LlamaTokenizer" and is_byte_level(tokenizer):
        return ""
    return named or _WHEN_UNNAMED.get(model_type, "")


def tokenizer_class(name: str, config: Json) -> TokenizerClass:
    prefix = config.get("add_prefix_space")
    if name == "LlamaTokenizer":
        scheme = "never" if prefix is False else "always" if config.get("legacy") else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        decoders = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *([] if prefix is False else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]),
        ]
        return TokenizerClass(
            {"normalizer": None, "pre_tokenizer": spaces, "decoder": {"type": "Sequence", "decoders": decoders}},
            {"fuse_unk": True, "byte_fallback": True},
            {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
        )
    if name not in BYTE_LEVEL_CLASSES:
        return TokenizerClass({}, None, {})
    steps = {"normalizer": None, "pre_tokenizer": byte_level(bool(prefix), True), "decoder": byte_level(True, True)}
    if name in _QWEN:
        words = sequence([split(_QWEN[name]), byte_level(bool(prefix), False)])
        steps |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": words}
    names = ("eos_token", "unk_token", "pad_token" if name in _QWEN else "bos_token")
    return TokenizerClass(steps, {}, dict.fromkeys(names, "<|endoftext|>"))


def pre_tokenizers(tokenizer: Json) -> list[Json]:
    step = tokenizer.get("pre_tokenizer")
    return list(step.get("pretokenizers", [step])) if step else []


def is_byte_level(tokenizer: Json) -> bool:
    return any(step["type"] == "ByteLevel" for step in pre_tokenizers(tokenizer))


def byte_level(prefix: bool, regex: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def split(regex: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def sequence(steps: list[Json]) -> Json:
    return {"type": "Sequence", "pretokenizers": steps}
