"""The tokenizer files of a package."""

from dataclasses import dataclass

from mobius.exporter.source import Source

FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


@dataclass(frozen=True)
class TokenizerFiles:
    files: dict[str, bytes]


def prepare_tokenizer(source: Source, vocabulary: int) -> TokenizerFiles:
    source.fetch(FILES)
    if not source.has("tokenizer.json"):
        raise source.lacks("tokenizer")
    return TokenizerFiles({name: (source.folder / name).read_bytes() for name in FILES if source.has(name)})
