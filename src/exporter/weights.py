"""A model's weights as a graph sees them: the checkpoint's, unpacked if they are quantized, plus any adapter."""

from dataclasses import dataclass
from typing import Protocol

from mobius.components.tensors import Weight, equal
from mobius.exporter.checkpoint import Account, Checkpoint
from mobius.exporter.lora import Adapter, Merged
from mobius.exporter.prequantized import Scheme, Unpacked
from mobius.tasks.config import DecoderConfig
from mobius.tasks.decoder import EMBEDDING, HEAD


class Ledger(Protocol):
    """Hands tensors to one graph. See `Account`."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...]) -> Weight: ...

    def close(self, ignorable: list[str]) -> None: ...


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    scheme: Scheme | None
    adapter: Adapter | None
    declared_tied: bool  # in config.json, which decides what an adapter of the embedding or the head reaches

    def open(self) -> Ledger:
        account = Account(self.checkpoint)
        ledger: Ledger = Unpacked(account, self.checkpoint, self.scheme) if self.scheme else account
        return Merged(ledger, self.adapter, self.declared_tied) if self.adapter else ledger

    def tied(self, config: DecoderConfig) -> bool:
        """Where there are both an embedding and a head, their values decide, whatever the config says."""
        ledger, shape = self.open(), (config.vocabulary, config.norm.size)
        if EMBEDDING in ledger and HEAD in ledger:
            return equal(ledger.take(EMBEDDING, shape), ledger.take(HEAD, shape))
        return config.tied
