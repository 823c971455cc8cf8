"""The stack that every family shares: embedding, layers, final norm and head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mobius.components.cache import Cache, DynamicCache, LatentCache, Narrowing, PagedCache
from mobius.components.linear import Vocabulary, linear
from mobius.components.norm import Norm, add_rms_norm, rms_norm
from mobius.components.recurrent import GatedDelta
from mobius.tasks.config import DecoderConfig, Layer
from mobius.tasks.task import Target

if TYPE_CHECKING:
    from mobius.components.graph import Graph, Value

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
DRAFT_HEAD, VISION = "mtp", "visual"  # prefixes of tensors


def build_decoder(g: Graph, config: DecoderConfig, target: Target, narrowing: Narrowing | None = None) -> Cache:
    """Emit the whole graph. Returns its cache, which knows the buffers that the runtime must allocate."""
    rope, length = config.positions.rope, target.context_length
    paged = LatentCache if config.latent and target.absorbed else PagedCache
    cache = paged(g, rope, length, target.block_size, narrowing) if target.paged else DynamicCache(g, rope, length)
    vocabulary = _vocabulary(g, config)
    x = g.scale(vocabulary.embed(cache.input_ids), config.embedding_scale)
    x = _stack(g, config.layers, config.norm, cache, x, "hidden_states" if config.draft_layer else None)
    cache.finish(vocabulary.logits(g.scale(x, config.logit_scale)), config.vocabulary)
    return cache


def build_draft_head(g: Graph, config: DecoderConfig, layer: Layer, target: Target) -> None:
    """The multi-token prediction head: from a hidden state and the token chosen after it, the token after that."""
    cache = PagedCache(g, config.positions.rope, target.context_length, target.block_size)
    vocabulary = _vocabulary(g, config)
    head, norm, shape = g[DRAFT_HEAD], config.norm, ("num_tokens", config.norm.size)
    token = rms_norm(head["pre_fc_norm_embedding"], vocabulary.embed(cache.input_ids), norm)
    hidden = rms_norm(head["pre_fc_norm_hidden"], g.input("hidden_states", g.dtype, shape), norm)
    x = linear(head, g.op.Concat(token, hidden, axis=-1), 2 * norm.size, {"fc": norm.size}, sensitive=["fc"])
    cache.finish(vocabulary.logits(_stack(head, [layer], norm, cache, x, "hidden_states_out")), config.vocabulary)


def _vocabulary(g: Graph, config: DecoderConfig) -> Vocabulary:
    tied = None if not config.tied else HEAD if HEAD in g and EMBEDDING not in g else EMBEDDING
    return Vocabulary(g, config.vocabulary, config.norm.size, tied)


def _stack(g: Graph, layers: Sequence[Layer], norm: Norm, cache: Cache, x: Value, output: str | None) -> Value:
    """The final states of the rows that need logits. Those of every row are computed only as a named `output`."""
    residual = None
    for index, layer in enumerate(layers):
        prune = output is None and index == len(layers) - 1
        x, residual = _layer(g["layers"][index], layer, norm, cache, x, residual, prune)
    x, _ = add_rms_norm(g["norm"], x, residual, norm)
    if output is None:
        return x
    g.output(output, x, g.dtype, ["num_tokens", norm.size])
    return cache.wanted_rows(x)


def _layer(
    g: Graph, layer: Layer, norm: Norm, cache: Cache, x: Value, residual: Value | None, prune: bool
) -> tuple[Value, Value]:
    """One pre-norm block. Each residual add is fused into the norm that follows it."""
    x, residual = add_rms_norm(g["input_layernorm"], x, residual, norm)
    x = layer.attention.emit(g["linear_attn" if isinstance(layer.attention, GatedDelta) else "self_attn"], x, cache)
    if prune:
        x, residual = cache.wanted_rows(x), cache.wanted_rows(residual)
    x, residual = add_rms_norm(g["post_attention_layernorm"], x, residual, norm)
    return layer.mlp.emit(g["mlp"], x), residual
