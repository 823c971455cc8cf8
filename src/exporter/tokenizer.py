"""The tokenizer files of a package: what transformers would load from the checkpoint, written out in full.

transformers itself takes seconds and hundreds of megabytes to do that, so this works on the JSON.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mobius.components.errors import Problem, Refused
from mobius.exporter import tokenizer_classes as classes
from mobius.exporter.jsonfile import encode, read_object
from mobius.exporter.source import Source
from mobius.exporter.tokenizer_classes import Json

FILE, CONFIG = "tokenizer.json", "tokenizer_config.json"
VOCAB, MERGES, SENTENCEPIECE = "vocab.json", "merges.txt", "tokenizer.model"
SPECIAL, ADDED = "special_tokens_map.json", "added_tokens.json"
MAX_BYTES = 96 << 20

_RESAVE = "Load the tokenizer with transformers' AutoTokenizer, and save_pretrained() it into the checkpoint's folder."


@dataclass(frozen=True)
class TokenizerFiles:
    files: dict[str, bytes]
    notes: tuple[str, ...]
    special_ids: dict[str, int]  # of eos_token and its like
    spare_ids: tuple[int, ...]  # that neither plain text nor the chat template gives


def tokenizer_source(model: Source, adapter: Source | None) -> Source:
    """A fine-tune that saved a tokenizer was trained with that one, and perhaps with a chat template of its own."""
    if adapter and adapter.has("chat_template.jinja") and not adapter.has(CONFIG):
        cause = f"{adapter.name} has a chat template, but not the tokenizer that it goes with."
        raise Refused(Problem(cause, "Save the whole tokenizer there, or remove the template to get the model's."))
    return adapter if adapter and adapter.has(CONFIG) else model


def prepare_tokenizer(source: Source, vocabulary: int, model_config: Json) -> TokenizerFiles:
    """`vocabulary` is the number of embedding rows."""
    try:
        return _prepare(source, vocabulary, model_config)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"The tokenizer files of {source.name} are not as transformers writes them ({error!r:.200})."
        raise Refused(Problem(cause, "Download them again.")) from None


def _prepare(source: Source, vocabulary: int, model_config: Json) -> TokenizerFiles:
    from mobius.exporter import template, template_rewrite  # Jinja is too slow to import for a refusal from the config

    source.fetch([FILE, CONFIG, SPECIAL, ADDED, template.OLD_FILE, *template.NAMED_FILES.values()])
    config = source.optional_json(CONFIG)
    if "added_tokens_decoder" not in config:
        config |= source.optional_json(SPECIAL)
    templates = template.find_templates(source.folder, config)
    tokenizer = read_object(source.folder / FILE, MAX_BYTES) if source.has(FILE) else _from_merges(source)
    name = classes.class_name(model_config, config, tokenizer)
    if not source.has(FILE) and name not in classes.BYTE_LEVEL_CLASSES:
        cause = f"{source.name} has {VOCAB} and {MERGES}, but no tokenizer_class that says how to split text."
        raise Refused(Problem(cause, f"Add the model's {FILE}."))
    kind = classes.tokenizer_class(name, config)
    tokenizer |= {**kind.steps, "model": _bpe(tokenizer["model"], kind.model), "truncation": None, "padding": None}
    _spell_out_splits(tokenizer)

    vocab, added = tokenizer["model"]["vocab"], _listed_tokens(source, config, tokenizer)
    defaults = {key: text for key, text in kind.special.items() if text in vocab or text in added}
    special = template.special_tokens(defaults | config)
    tokenizer["added_tokens"] = tokens = _numbered(added, [*special.values(), *_extra_tokens(config)], vocab)
    ids = {token["content"]: token["id"] for token in tokens}
    last = _last_id(vocab, ids, vocabulary)
    if not source.has(FILE):
        tokenizer["post_processor"] = _post_processor(config, special, ids)
    around = _ids_around_text(tokenizer)

    settings: Json = {"tokenizer_class": "PreTrainedTokenizerFast", **special, "clean_up_tokenization_spaces": False}
    special_ids = {key: ids[text] for key, text in special.items()}
    settings["add_bos_token"] = bos = around[:1] == [special_ids.get("bos_token")]
    settings["add_eos_token"] = around[bos:][-1:] == [special_ids.get("eos_token")]
    chat, lacking = template_rewrite.rewrite(templates, special) if templates else ("", [])
    compact = json.dumps(tokenizer, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    files = {FILE: compact.encode(), CONFIG: encode(settings)}
    files |= {template.FILE: chat.encode()} if chat else {}

    in_prompts = {*around, *(i for key, i in special_ids.items() if key in chat or key == "bos_token")}
    spare = [x["id"] for x in tokens if x["special"] and x["id"] not in in_prompts and x["content"] not in chat]
    spare += range(last + 1, vocabulary)[-1:]
    return TokenizerFiles(files, tuple(_notes(tokenizer, config, lacking)), special_ids, tuple(spare))


def _from_merges(source: Source) -> Json:
    from mobius.exporter.template import read_text

    source.fetch([VOCAB, MERGES, SENTENCEPIECE])
    if source.has(VOCAB) and source.has(MERGES):
        lines = read_text(source.folder / MERGES, MAX_BYTES).split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        return {"version": "1.0", "model": {"vocab": read_object(source.folder / VOCAB, MAX_BYTES), "merges": merges}}
    if source.has(SENTENCEPIECE):
        cause = f"{source.name} has its tokenizer only as {SENTENCEPIECE}, which GenAI does not read."
        raise Refused(Problem(cause, f"{_RESAVE} That needs the sentencepiece or the tiktoken package."))
    cause = f"{source.name} has no tokenizer: neither {FILE}, nor {VOCAB} with {MERGES}."
    raise Refused(Problem(cause, "Copy in the tokenizer files of the model that it was trained from."))


def _bpe(model: Json, options: Json | None) -> Json:
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        cause = f"{FILE} holds a {model.get('type', 'non-BPE')} tokenizer; mobius writes only BPE ones for GenAI."
        raise Refused(Problem(cause, "Export a model that has a BPE tokenizer."))
    vocab, merges = model["vocab"], model["merges"]
    for i, merge in enumerate(merges):
        merges[i] = pair = merge.split(" ") if isinstance(merge, str) else merge  # as text, GenAI misreads some
        if len(pair) != 2 or pair[0] not in vocab or pair[1] not in vocab or pair[0] + pair[1] not in vocab:
            cause = (
                f"The tokenizer's merge number {i + 1}, {merge!r:.80}, does not join two of its tokens into a third."
            )
            raise Refused(Problem(cause, "Take the vocabulary and the merges from the same model."))
    return {"type": "BPE", **(model if options is None else options), "dropout": None, "vocab": vocab, "merges": merges}


def _spell_out_splits(tokenizer: Json) -> None:
    """Of a sequence of pre-tokenizers, GenAI runs only the regular expressions."""
    steps = []
    for step in (given := classes.pre_tokenizers(tokenizer)):
        if step["type"] == "Digits" and step["individual_digits"]:
            steps.append(classes.split(r"\p{N}"))
        elif step["type"] == "ByteLevel" and step.get("use_regex", True) and not step["add_prefix_space"]:
            steps += [classes.split(classes.GPT2_WORDS), classes.byte_level(False, False)]
        else:
            steps.append(step)
    if len(given) > 1:
        tokenizer["pre_tokenizer"] = classes.sequence(steps)


def _listed_tokens(source: Source, config: Json, tokenizer: Json) -> dict[str, Json]:
    """The added tokens that any file gives an id, by their text. Of two entries, the later one counts."""
    listed = tokenizer.get("added_tokens") or []
    if "added_tokens_decoder" in config:
        listed += [{**token, "id": int(i)} for i, token in config["added_tokens_decoder"].items()]
    else:
        listed = [{"id": i, "content": text} for text, i in source.optional_json(ADDED).items()] + listed
    return {token["content"]: token for token in listed}


def _extra_tokens(config: Json) -> Iterator[str]:
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(tokens := config.get(key), list):
            yield from (token["content"] if isinstance(token, dict) else token for token in tokens)


def _numbered(listed: dict[str, Json], special: list[str], vocab: dict[str, int]) -> list[Json]:
    """The added tokens, under the ids that transformers gives them: each new one follows the last."""
    unlisted = [{"content": text, "special": True} for text in dict.fromkeys(special) if text not in listed]
    tokens, next_id, named = [], len(vocab), set(special)
    for token in sorted(listed.values(), key=lambda token: token["id"]) + unlisted:
        text = token["content"]
        i = vocab.get(text, next_id)
        next_id = max(next_id, i + 1)
        if token.get("id", i) != i:
            cause = f"The tokenizer's files give {text!r:.80} the id {token['id']}, but it would load as {i}."
            fix = f"List the same added tokens, with no gap or repeat in their ids, in {FILE} and {CONFIG}."
            raise Refused(Problem(cause, fix))
        flags = {key: token.get(key, False) for key in ("single_word", "lstrip", "rstrip")}
        flags["special"] = token.get("special", False) or text in named
        tokens.append({"id": i, "content": text, **flags, "normalized": token.get("normalized", not flags["special"])})
    return sorted(tokens, key=lambda token: token["id"])


def _last_id(vocab: dict[str, int], added: dict[str, int], vocabulary: int) -> int:
    for text, i in (*vocab.items(), *added.items()):
        if type(i) is not int or not 0 <= i < vocabulary:
            cause = f"The token {text!r:.80} has the id {i!r:.20}, but the embedding has only {vocabulary:,} rows."
            raise Refused(Problem(cause, "Use the model's own tokenizer, or resize_token_embeddings() and save it."))
    return max((*vocab.values(), *added.values()))


def _post_processor(config: Json, special: dict[str, str], ids: dict[str, int]) -> Json | None:
    """add_bos_token and add_eos_token count only where there is no tokenizer.json."""
    bos, eos = (
        [special[key]] if key in special and config.get(f"add_{key}") else [] for key in ("bos_token", "eos_token")
    )

    def wrapped(name: str) -> list[Json]:
        before, after = ([{"SpecialToken": {"id": text, "type_id": 0}} for text in side] for side in (bos, eos))
        return [*before, {"Sequence": {"id": name, "type_id": 0}}, *after]

    tokens = {text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in bos + eos}
    parts = {"single": wrapped("A"), "pair": wrapped("A") + wrapped("B"), "special_tokens": tokens}
    return {"type": "TemplateProcessing", **parts} if tokens else None


def _ids_around_text(tokenizer: Json) -> list[Any]:
    """Loading it checks every part but the vocabulary, which is left out for speed."""
    from tokenizers import Tokenizer

    hollow = {**tokenizer, "model": {**tokenizer["model"], "vocab": {}, "merges": []}}
    try:
        return list(Tokenizer.from_str(json.dumps(hollow)).encode("").ids)
    except Exception as error:  # tokenizers raises no narrower type
        raise Refused(Problem(f"The tokenizer does not load: {error}.", "Download its files again.")) from None


def _notes(tokenizer: Json, config: Json, lacking: list[str]) -> Iterator[str]:
    unaffected = "`mobius run` and `mobius serve` do not use it."
    plain = (tokenizer.get("normalizer") or {}) in ({}, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
    if not (plain and classes.is_byte_level(tokenizer) and all(map(_genai_runs, classes.pre_tokenizers(tokenizer)))):
        yield f"og.Tokenizer only approximates this kind of tokenizer; transformers gives the exact ids. {unaffected}"
    if lacking:
        yield f"og.Tokenizer fails on a chat that reaches these in the template: {', '.join(lacking)}. {unaffected}"
    if config.get("auto_map"):
        yield "The tokenizer's own code was not run: this is the tokenizer that transformers loads without it."
    for key in ("split_special_tokens", "sanitize_control_tokens"):
        if config.get(key):
            yield f"The tokenizer's {key} is not kept: a special token in the text is encoded as that token."


def _genai_runs(step: Json) -> bool:
    """GenAI has no Unicode regular expressions, only code for the usual ones."""
    if step["type"] == "Split" and step["behavior"] == "Isolated":
        regex: str = step["pattern"].get("Regex", "")
        return regex.endswith(r"|\s+(?!\S)|\s+") or regex in (r"\p{N}", r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+")
    return step["type"] == "ByteLevel" and not step["add_prefix_space"]
