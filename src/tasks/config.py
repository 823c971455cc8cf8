"""A decoder described in components' specs, and the parts of config.json that the families share."""

from collections.abc import Sequence
from dataclasses import dataclass

from mobius.components.attention import Attention
from mobius.components.cache import Heads
from mobius.components.dtypes import DType
from mobius.components.mla import LatentAttention
from mobius.components.mlp import MLP
from mobius.components.moe import Experts
from mobius.components.norm import Norm
from mobius.components.recurrent import GatedDelta
from mobius.tasks.positions import Positions, parse_positions
from mobius.tasks.raw import MAX_HEADS, MAX_LAYERS, MAX_POSITIONS, RawConfig

FULL, SLIDING = "full_attention", "sliding_attention"

# Keys that change the result in some implementation, with the one value that mobius implements.
_NEUTRAL = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "per_layer_config": None,
    "rope_interleaved": False,
    "transformers_weights": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


@dataclass(frozen=True)
class Layer:
    attention: Attention | LatentAttention | GatedDelta
    mlp: MLP | Experts


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    norm: Norm
    positions: Positions
    layers: tuple[Layer, ...]
    tied: bool  # what the config claims; the tensors decide
    plain_length: int | None  # set where attention past this length is dual-chunk
    embedding_scale: float = 1
    logit_scale: float = 1
    prediction_layers: int = 0  # that may follow the last layer in the checkpoint, and are left out
    draft_layer: Layer | None = None  # of the multi-token prediction head, if the package is to have one
    attachments: tuple[str, ...] = ()  # prefixes of tensors that the model's text does not depend on

    @property
    def latent(self) -> bool:
        return isinstance(self.layers[0].attention, LatentAttention)

    def state_bytes(self, dtype: DType) -> int:
        """What the recurrent layers keep for one request, whatever its length."""
        recurrent = (layer.attention for layer in self.layers if isinstance(layer.attention, GatedDelta))
        return sum(state.size for layer in recurrent for state in layer.states(dtype))


def layer_count(raw: RawConfig) -> int:
    return raw.integer("num_hidden_layers", most=MAX_LAYERS)


def parse_decoder(
    raw: RawConfig,
    positions: Positions,
    attention: Sequence[Attention | LatentAttention | GatedDelta],
    mlps: Sequence[MLP | Experts],
) -> DecoderConfig:
    raw.choice("hidden_act", ("silu", "swish"))
    for key, neutral in _NEUTRAL.items():
        if raw.get(key, neutral) not in (neutral, {}):
            raw.reject(key, "mobius does not implement that", "Export a model that does not use it.")
    stray = None if "sliding_window" in raw.read else raw.nullable("sliding_window", None, most=MAX_POSITIONS)
    if stray and stray < positions.max_length:
        why = "this family has no window, and transformers applies it when generating but not to a prompt"
        raw.reject("sliding_window", why, 'Set it to null. For a Llama that has a window, set model_type "mistral".')
    chunks = raw.section("dual_chunk_attention_config")
    return DecoderConfig(
        vocabulary=raw.integer("vocab_size"),
        norm=Norm(raw.integer("hidden_size"), raw.number("rms_norm_eps")),
        positions=positions,
        layers=tuple(map(Layer, attention, mlps)),
        tied=raw.flag("tie_word_embeddings"),
        plain_length=chunks.integer("chunk_size", most=MAX_POSITIONS) if chunks.values else None,
    )


def parse_grouped_query(
    raw: RawConfig,
    windows: Sequence[int | None] | None = None,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    packed: bool = False,
    partial_rotary: bool = False,
) -> DecoderConfig:
    """A decoder of grouped-query attention and gated MLPs. `windows` has one entry for each layer."""
    hidden, query = raw.integer("hidden_size"), raw.integer("num_attention_heads", most=MAX_HEADS)
    key_value, size = raw.integer("num_key_value_heads", query), raw.integer("head_dim", max(hidden // query, 1))
    norm = Norm(size, raw.number("rms_norm_eps")) if qk_norm else None
    attention = [
        Attention(hidden, Heads(query, key_value, size, window, norm), qkv_bias, output_bias, packed)
        for window in windows or [None] * layer_count(raw)
    ]
    mlp = MLP(hidden, raw.integer("intermediate_size"), mlp_bias, packed)
    return parse_decoder(raw, parse_positions(raw, size, partial=partial_rotary), attention, [mlp] * len(attention))


def parse_windows(raw: RawConfig, window: int | None, default: list[str]) -> list[int | None]:
    """Each layer's window, from `layer_types` or else from the family's `default`."""
    kinds = raw.per_layer("layer_types", (FULL, SLIDING), default)
    if window is None and SLIDING in kinds:
        raw.reject("layer_types", "it has sliding layers, but the sliding window is off or has no size")
    return [window if kind == SLIDING else None for kind in kinds]
