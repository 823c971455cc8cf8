"""What a family states about itself, and what an export aims at."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mobius.components.dtypes import DType
from mobius.components.errors import Problem
from mobius.tasks.config import DecoderConfig
from mobius.tasks.eligibility import decoder_eligibility
from mobius.tasks.raw import RawConfig

PAGED_ATTENTION = "paged-attention"
DECOMPRESSED_ATTENTION = "decompressed-attention"
FEATURES = (PAGED_ATTENTION, DECOMPRESSED_ATTENTION)


@dataclass(frozen=True)
class Target:
    """The user's options, with every default filled in."""

    features: tuple[str, ...]
    ep: str
    dtype: DType
    runtime: str
    context_length: int
    block_size: int
    max_batch_size: int
    yarn: float | None
    gpu_memory: int | None
    quantize: str | None  # the weight format
    kv_cache: DType | None
    mtp: bool  # whether a multi-token prediction head is wanted

    @property
    def paged(self) -> bool:
        return PAGED_ATTENTION in self.features

    @property
    def decompressed(self) -> bool:
        return DECOMPRESSED_ATTENTION in self.features

    @property
    def absorbed(self) -> bool:
        """Whether latent attention caches its latent rows, not the keys and values that they expand to."""
        return self.paged and not self.decompressed

    @property
    def cuda(self) -> bool:
        return self.ep == "cuda"


@dataclass(frozen=True)
class Task:
    """A model family."""

    defaults: Mapping[str, Any]  # what transformers assumes for a key that config.json leaves out
    parse: Callable[[RawConfig], DecoderConfig]
    eligibility: Callable[[DecoderConfig, Target], Iterator[Problem]] = decoder_eligibility
    yarn_base: Callable[[int], int] = int  # max_position_embeddings -> the length that --yarn stretches
    nested: bool = False  # the text model of a checkpoint that also sees, described under text_config

    def text_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """The part of config.json that describes the decoder. Either level may tie the head."""
        if not self.nested:
            return values
        text = inner if isinstance(inner := values.get("text_config"), dict) else {}
        return text | ({"tie_word_embeddings": True} if values.get("tie_word_embeddings") is True else {})
