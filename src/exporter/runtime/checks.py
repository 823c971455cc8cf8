"""What `mobius verify` measures, and how far each figure may go."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers.decoders import ByteLevel

from mobius.components.dtypes import Array, DType
from mobius.components.errors import Refused
from mobius.exporter.runtime.sample import CHATS, SNIPPETS
from mobius.exporter.runtime.text import Text

MARGIN = 3  # a package may be this many times as far from f32 as transformers is
ROWS = 288  # logits are compared for this many tokens at the end of each sequence
RUN = 32  # tokens; a fault that starts at some position must not hide behind those before it
REROUTED = 0.15  # the share of tokens that a rounding may send to another expert


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    value: float | None = None  # None where the check is exact, or the figure is not finite
    bound: float | None = None


@dataclass(frozen=True)
class Distance:
    """How far some logits are from the f32 reference's."""

    error: float  # relative L2 of a token's centred logits: the median of the worst run
    kl: float  # mean, in nats
    disagreement: float  # the share of tokens with another best guess
    tie: float  # how far the gaps between the leading logits move: the ninth decile


def yardstick(dtype: DType, has_experts: bool) -> DType:
    """The dtype at which transformers' own distance from f32 is measured.

    One rounding can reroute a token at any dtype, and that moves all later tokens. Only bf16 does it in every text.
    """
    return DType.BF16 if has_experts else dtype


def bounds(noise: Distance, tokens: int) -> Distance:
    """`noise` is transformers' own distance at the yardstick. The constants are all that f32 gets."""
    return Distance(
        error=MARGIN * noise.error + 2e-4,
        kl=MARGIN**2 * noise.kl + 1e-6,
        disagreement=MARGIN * noise.disagreement + 12 / tokens,
        tie=MARGIN * noise.tie + 2e-3,
    )


def distance(logits: Array, exact: Array, has_experts: bool) -> Distance:
    errors, kls, disagreements, ties = np.array([_per_token(*pair) for pair in zip(logits, exact, strict=True)]).T
    runs = np.array_split(errors, max(len(errors) // RUN, 1))
    return Distance(
        error=float(_settled(np.array([np.median(run) for run in runs]), has_experts).max()),
        kl=float(_settled(kls, has_experts).mean()),
        disagreement=float(disagreements.mean()),
        tie=float(np.quantile(ties, 0.9)),
    )


def _per_token(logits: Array, exact: Array) -> tuple[float, float, float, float]:
    if not np.isfinite(logits).all():
        return np.nan, np.nan, 1, np.nan
    expected = _log_softmax(exact)
    shift = _log_softmax(logits) - expected
    kl, tie = -(np.exp(expected) * shift).sum(), np.ptp(shift[np.argpartition(exact, -8)[-8:]])
    return shift.std() / expected.std(), max(kl, 0), logits.argmax() != exact.argmax(), tie


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits.astype(np.float64) - logits.max()
    return shifted - float(np.log(np.exp(shifted).sum()))


def _settled(values: Array, has_experts: bool) -> Array:
    """The figures, less the largest few if the model routes its tokens. A NaN is never left out."""
    spared = int(REROUTED * len(values)) if has_experts and np.isfinite(values).all() else 0
    return np.sort(values)[: len(values) - spared]


def _bounded(name: str, value: float, bound: float, detail: str) -> Check:
    return Check(name, value <= bound, detail, value if np.isfinite(value) else None, bound)


def logits_checks(found: Distance, bound: Distance, tokens: int) -> Iterator[Check]:
    yield _bounded("logits error", found.error, bound.error, f"relative L2, over {tokens} tokens")
    yield _bounded("KL divergence", found.kl, bound.kl, "nats per token")
    least = max(1 - bound.disagreement, 0)
    passed = found.disagreement <= bound.disagreement
    yield Check("top-1 agreement", passed, "the bound is a minimum", 1 - found.disagreement, least)


def int4_check(found: Distance, bound: Distance) -> Check:
    return _bounded("error beyond int4", found.error, bound.error, "relative L2, from transformers on int4 weights")


def generation_check(tokens: Sequence[int], exact: Array, bound: Distance, has_experts: bool, where: str) -> Check:
    """`exact` has the reference's logits for each generated token, which must be the best one or nearly tie with it."""
    gaps = exact.max(-1) - exact[range(len(tokens)), tokens]
    detail = f"gap to the best logit; {int((gaps == 0).sum())} of {len(gaps)} tokens are the best, {where}"
    return _bounded("generation", float(_settled(gaps, has_experts).max()), bound.tie, detail)


def eos_check(found: set[int], stops: set[int], ends: set[int]) -> Check:
    """A package stops wherever transformers does, and at no id that the source does not call an end."""
    if missing := stops - found:
        return Check("EOS ids", False, f"transformers also stops at {sorted(missing)}")
    if extra := found - ends:
        return Check("EOS ids", False, f"the source does not stop at {sorted(extra)}")
    return Check("EOS ids", True, str(sorted(found)))


def tokenizer_check(genai: Any, text: Text, reference: Any) -> Check:
    """The ids from og.Tokenizer, and from tokenizer.json as `mobius run` and `mobius serve` read it."""
    detail = f"the same ids for {len(SNIPPETS)} texts"
    for snippet in SNIPPETS:
        if text.encode(snippet) != reference.encode(snippet):
            return Check("tokenizer", False, f"other ids for {snippet[:32]!a}")
        if genai.encode(snippet).tolist() != reference.encode(snippet, add_special_tokens=False):
            if _is_byte_level(reference):
                return Check("tokenizer", False, f"other ids in og.Tokenizer for {snippet[:32]!a}")
            detail = "the same ids in mobius, but NOT in og.Tokenizer, which only approximates SentencePiece"
    return Check("tokenizer", True, detail)


def chat_check(genai: Any, text: Text, reference: Any) -> Check:
    if not reference.chat_template:
        return Check("chat prompt", not text.has_template, "the source has no template")
    compared = 0
    for chat in CHATS:
        try:
            expected = reference.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        except TemplateError:  # some templates take no system message
            continue
        try:
            prompt, ids = genai.apply_chat_template(json.dumps(chat)), text.encode_chat(chat)
        except (RuntimeError, Refused) as error:
            return Check("chat prompt", False, f"it does not render: {str(error).splitlines()[0][:80]!a}")
        if prompt != expected:
            at = next(i for i in range(len(expected) + 1) if prompt[i : i + 1] != expected[i : i + 1])
            return Check("chat prompt", False, f"{prompt[at : at + 24]!a} in place of {expected[at : at + 24]!a}")
        in_genai = genai.encode(prompt).tolist() if _is_byte_level(reference) else ids
        if not ids == in_genai == reference.encode(expected, add_special_tokens=False):
            return Check("chat prompt", False, "the same text, but other ids")
        compared += 1
    return Check("chat prompt", True, f"the same text and ids for {compared} of {len(CHATS)} chats")


def _is_byte_level(reference: Any) -> bool:
    """The kind of tokenizer that og.Tokenizer implements in full."""
    return isinstance(reference.backend_tokenizer.decoder, ByteLevel)
