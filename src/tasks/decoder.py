"""The stack that every family shares: embedding, layers, final norm and head."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mobius.components.cache import Cache, DynamicCache, LatentCache, Narrowing, PagedCache
from mobius.components.linear import Vocabulary
from mobius.components.norm import Norm, add_rms_norm
from mobius.tasks.config import DecoderConfig, Layer
from mobius.tasks.task import Target

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def build_decoder(g: Graph, config: DecoderConfig, target: Target, narrowing: Narrowing | None = None) -> Cache:
    """Emit the whole graph. Returns its cache, which knows the buffers that the runtime must allocate."""
    rope, length = config.positions.rope, target.context_length
    paged = LatentCache if config.latent and target.absorbed else PagedCache
    cache = paged(g, rope, length, narrowing) if target.paged else DynamicCache(g, rope, length)
    tied = None if not config.tied else HEAD if HEAD in g and EMBEDDING not in g else EMBEDDING
    vocabulary = Vocabulary(g, config.vocabulary, config.norm.size, tied)
    x, residual = g.scale(vocabulary.embed(cache.input_ids), config.embedding_scale), None
    for index, layer in enumerate(config.layers):
        x, residual = decoder_layer(g["layers"][index], layer, config.norm, cache, x, residual)
    x, _ = add_rms_norm(g["norm"], x, residual, config.norm)
    cache.finish(vocabulary.logits(g.scale(cache.wanted_rows(x), config.logit_scale)), config.vocabulary)
    return cache


def decoder_layer(
    g: Graph, layer: Layer, norm: Norm, cache: Cache, x: Value, residual: Value | None
) -> tuple[Value, Value]:
    """One pre-norm block. Each residual add is fused into the norm that follows it."""
    x, residual = add_rms_norm(g["input_layernorm"], x, residual, norm)
    x = layer.attention.emit(g["self_attn"], x, cache)
    x, residual = add_rms_norm(g["post_attention_layernorm"], x, residual, norm)
    return layer.mlp.emit(g["mlp"], x), residual
