"""When generation stops, and how it samples by default."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mobius.components.errors import Problem, Refused
from mobius.exporter.source import CONFIG, Source
from mobius.exporter.tokenizer import TokenizerFiles

FILE = "generation_config.json"

# transformers' defaults.
SEARCH: dict[str, Any] = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
# Settings that change transformers' output and that a package cannot hold, each with the value that turns it off.
LEFT_OUT = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beams"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), 0),  # other servers read these
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings", "suppress_tokens")),
    **dict.fromkeys(("exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id")),
    "watermarking_config": None,
}
LEFT_OUT_OF_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "top_h": None, "typical_p": 1}


@dataclass(frozen=True)
class Generation:
    token_ids: dict[str, Any]  # for genai_config.json's model section
    search: dict[str, Any]
    notes: tuple[str, ...] = ()


def parse_generation(source: Source, config: dict[str, Any], tokenizer: TokenizerFiles, vocabulary: int) -> Generation:
    text_config = config.get("text_config")
    config = {**_present(text_config if isinstance(text_config, dict) else {}), **_present(config)}
    files = {FILE: _present(source.optional_json(FILE)), CONFIG: config}
    bos, eos, pad = (list(dict.fromkeys(_ids(files, tokenizer, f"{name}_token"))) for name in ("bos", "eos", "pad"))
    stops = [i for i in eos if 0 <= i < vocabulary]
    if not stops:
        cause = f"No file of {source.name} names an end-of-sequence token among the model's {vocabulary:,} tokens."
        raise Refused(Problem(cause, f"Set eos_token_id in {FILE}."))
    # og.Generator takes the pad ids at the end of a prompt for padding, so it must be one that prompts do not hold.
    spare = [i for i in pad + stops if i in tokenizer.spare_ids] or tokenizer.spare_ids or stops
    token_ids = {"eos_token_id": stops, "pad_token_id": spare[0]}
    if bos and 0 <= bos[0] < vocabulary:
        token_ids["bos_token_id"] = bos[0]

    name = FILE if source.has(FILE) else CONFIG
    search = _search(name, files[name], vocabulary)
    off = LEFT_OUT | (LEFT_OUT_OF_SAMPLING if search["do_sample"] else {})
    notes = []
    if left_out := sorted(key for key in off if files[name].get(key) not in (None, [], off[key])):
        notes.append(f"GenAI will not apply these settings of {name}: {', '.join(left_out)}.")
    if outside := [str(i) for i in eos if i not in stops]:
        notes.append(f"These end-of-sequence ids are outside the vocabulary, and left out: {', '.join(outside)}.")
    return Generation(token_ids, search, tuple(notes))


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _ids(files: dict[str, dict[str, Any]], tokenizer: TokenizerFiles, token: str) -> Iterator[int]:
    for name, values in files.items():
        found = values.get(f"{token}_id", [])
        ids = found if isinstance(found, list) else [found]
        if not all(type(i) is int for i in ids):
            raise _wrong(name, f"{token}_id", found, "a whole number or a list of them")
        yield from ids
    if token in tokenizer.special_ids:
        yield tokenizer.special_ids[token]


def _search(name: str, values: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    sample, temperature, top_k, top_p, penalty = settings = [values.get(key, SEARCH[key]) for key in SEARCH]
    real = [type(value) in (int, float) and abs(value) < 1e30 for value in settings]
    rules = [
        (sample in (True, False), "true or false"),
        (real[1] and temperature >= 0, "a number, 0 or more"),
        (real[2] and top_k == int(top_k), "a whole number"),
        (real[3] and top_p >= 0, "a number, 0 or more"),
        (real[4] and penalty > 0, "a number above 0"),
    ]
    for key, value, (holds, rule) in zip(SEARCH, settings, rules, strict=True):
        if not holds:
            raise _wrong(name, key, value, rule)
    # Each of these means greedy. Written as it is, it would make the Engine refuse a request that asks to sample.
    greedy = {"temperature": temperature == 0, "top_k": top_k == 1, "top_p": top_p == 0}
    temperature, top_k, top_p = (SEARCH[key] if greedy[key] else values.get(key, SEARCH[key]) for key in greedy)
    return {
        "do_sample": bool(sample) and not any(greedy.values()),
        "temperature": float(temperature),
        # With a top_k of 0, GenAI on a CPU only estimates top_p's cut, and samples far outside it.
        "top_k": int(top_k) if 0 < top_k < vocabulary else vocabulary,
        "top_p": min(float(top_p), 1.0),
        "repetition_penalty": float(penalty),
    }


def _wrong(name: str, key: str, value: Any, rule: str) -> Refused:
    return Refused(Problem(f"{name}: {key} is {json.dumps(value)[:80]}; it must be {rule}.", f"Correct {name}."))
