"""Stopping and sampling defaults, as og.Generator and the Engine apply them, against transformers."""

import json
import shutil

import numpy as np
import onnxruntime_genai as og
import pytest
import torch
from checkpoints import EOS, VOCABULARY, edit_json
from traces import load_reference

import mobius
from mobius.components.errors import Refused
from mobius.exporter.generation import parse_generation
from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.source import Source
from mobius.exporter.tokenizer import TokenizerFiles, prepare_tokenizer

PROMPT = [5, 80, 17, 200, 33]
END_OF_TEXT = 256


@pytest.fixture
def checkpoint(case, tmp_path):
    return shutil.copytree(case("llama-16"), tmp_path / "in")


def configure(checkpoint, **settings):
    (checkpoint / "generation_config.json").write_text(json.dumps(settings))
    return checkpoint


def parse(checkpoint):
    source = Source.locate(checkpoint)
    config = source.config()
    return parse_generation(source, config, prepare_tokenizer(source, VOCABULARY, config), VOCABULARY)


def export(checkpoint, *features):
    out = checkpoint.with_name(f"out{len(features)}")
    mobius.export(checkpoint, out, ep="cpu", features=features)
    return out


def generator_replies(package, prompt, length, seeds=(0,)):
    model, replies = og.Model(str(package)), []
    for seed in seeds:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=len(prompt) + length, random_seed=seed)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        replies.append(generator.get_sequence(0)[len(prompt) :].tolist())
    return replies


def engine_replies(package, prompt, length, seeds=(0,)):
    engine = Engine(package)
    return [engine.generate([prompt], Sampling(length, seed=seed))[0] for seed in seeds]


def both(checkpoint, *arguments):
    paged = export(checkpoint, "paged-attention")
    return generator_replies(export(checkpoint), *arguments), engine_replies(paged, *arguments)


def greedy(checkpoint, prompt, length):
    options = {"max_new_tokens": length, "do_sample": False, "attention_mask": torch.ones(1, len(prompt))}
    return load_reference(checkpoint).generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("where", ["generation_config.json", "config.json", "tokenizer_config.json"])
def test_each_files_eos_stops_the_reply(where, checkpoint):
    reply = greedy(checkpoint, PROMPT, 12)
    at = next(i for i in range(2, 12) if reply[i] < 256 and reply[i] not in reply[:i])
    texts = {i: text for text, i in json.loads((checkpoint / "tokenizer.json").read_text())["model"]["vocab"].items()}
    change = {"eos_token": texts[reply[at]]} if "tokenizer" in where else {"eos_token_id": [257, reply[at]]}
    edit_json(checkpoint / where, **change)
    assert both(checkpoint, PROMPT, 12) == ([reply[:at]], [reply[:at]])


def test_eos_ids_outside_the_vocabulary_are_left_out(checkpoint):
    generation = parse(configure(checkpoint, eos_token_id=[-1, 7, VOCABULARY], bos_token_id=VOCABULARY))
    assert generation.token_ids == {"eos_token_id": [7, EOS], "pad_token_id": END_OF_TEXT}
    assert "left out: -1, 320" in generation.notes[0]


def test_no_eos_is_refused(checkpoint):
    edit_json(configure(checkpoint) / "config.json", eos_token_id=None)
    edit_json(checkpoint / "tokenizer_config.json", drop=["eos_token"])
    with pytest.raises(Refused, match="end-of-sequence token"):
        parse(checkpoint)


@pytest.mark.parametrize("pad", [0, EOS])  # "!", and the token that ends a message
def test_a_prompt_may_end_in_the_checkpoints_pad_id(pad, checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", drop=["pad_token"])
    package = export(configure(checkpoint, pad_token_id=pad))
    prompt = [pad, *PROMPT, pad]
    expected = [greedy(checkpoint, prompt, 6)]
    assert generator_replies(package, prompt, 6) == expected
    config = json.loads((package / "genai_config.json").read_text())
    edit_json(package / "genai_config.json", model={**config["model"], "pad_token_id": pad})
    assert generator_replies(package, prompt, 6) != expected


def test_with_no_spare_special_token_the_pad_id_is_an_unused_row(checkpoint):
    (checkpoint / "chat_template.jinja").write_text("{{ pad_token }}<|im_start|><|im_end|>")
    assert parse(configure(checkpoint, pad_token_id=-1)).token_ids["pad_token_id"] == VOCABULARY - 1


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"temperature": 0.5, "top_k": 6, "top_p": 0.7, "repetition_penalty": 1.1}, "generation_config.json"),
        ({"temperature": None, "top_k": None, "top_p": None}, "generation_config.json"),
        ({"top_k": 0}, "generation_config.json"),
        ({"top_k": 1000, "top_p": 0.3}, "generation_config.json"),
        ({"temperature": 2.0, "top_k": 3}, "config.json"),
    ],
)
def test_samples_follow_transformers_distribution(settings, name, checkpoint):
    edit_json(checkpoint / name, do_sample=True, **settings)
    if name == "config.json":
        (checkpoint / "generation_config.json").unlink()
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    expected = load_reference(checkpoint).generate(torch.tensor([PROMPT]), **options).scores[0][0].softmax(-1).numpy()
    order, count = np.argsort(-expected), 500
    for replies in both(checkpoint, PROMPT, 1, range(count)):
        found = np.bincount([(reply or [EOS])[0] for reply in replies], minlength=VOCABULARY) / count
        assert expected[found > 0].min() > 0
        # Kolmogorov-Smirnov, at a level of 0.001.
        assert np.abs(np.cumsum(found[order] - expected[order])).max() < 1.95 / count**0.5


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"do_sample": None, "top_k": 9}])
def test_settings_that_mean_greedy_still_let_a_request_sample(settings, checkpoint):
    expected = [greedy(checkpoint, PROMPT, 8)]
    assert both(configure(checkpoint, **{"do_sample": True, **settings}), PROMPT, 8) == (expected, expected)
    assert Engine(checkpoint.with_name("out1")).generate([PROMPT], Sampling(8, temperature=1.5, seed=1)) != expected


def test_the_repetition_penalty_applies_without_sampling(checkpoint):
    plain = [greedy(checkpoint, PROMPT, 40)]
    expected = [greedy(configure(checkpoint, repetition_penalty=1.5), PROMPT, 40)]
    assert expected != plain
    assert both(checkpoint, PROMPT, 40) == (expected, expected)


def test_config_json_samples_only_where_there_is_no_generation_config(checkpoint):
    edit_json(checkpoint / "config.json", do_sample=True)
    assert not load_reference(checkpoint).generation_config.do_sample
    assert parse(checkpoint).search["do_sample"] is False


def test_settings_that_genai_cannot_hold_are_noted(checkpoint):
    expected = [greedy(checkpoint, PROMPT, 4)]
    configure(checkpoint, num_beams=4, min_length=2, min_p=0.1, no_repeat_ngram_size=0, suppress_tokens=[])
    assert parse(checkpoint).notes == (
        "GenAI will not apply these settings of generation_config.json: min_length, num_beams.",
    )
    assert both(checkpoint, PROMPT, 4) == (expected, expected)
    assert "min_p" in parse(configure(checkpoint, do_sample=True, min_p=0.1)).notes[0]


@pytest.mark.parametrize(
    "setting",
    [
        {"eos_token_id": "2"},
        {"pad_token_id": [[1]]},
        {"do_sample": "yes"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 2.5},
        {"top_p": "0.9"},
        {"repetition_penalty": 0},
    ],
)
def test_bad_values_are_refused(setting, checkpoint):
    with pytest.raises(Refused, match=f"generation_config.json: {next(iter(setting))} is"):
        parse(configure(checkpoint, **setting))


def test_published_generation_configs(shared, tmp_path):
    paths = sorted((shared / "configs/generation").glob("*.json"))
    assert paths
    for path in paths:
        published = json.loads(path.read_text())
        generation = parse_generation(
            Source.locate(configure(tmp_path, **published)), {}, TokenizerFiles({}, (), {}, ()), 151_936
        )
        assert generation.token_ids["eos_token_id"] == published["eos_token_id"]
        assert generation.search == {"top_k": 50, "repetition_penalty": 1.0} | {
            key: published[key] for key in generation.search.keys() & published.keys()
        }
        assert generation.notes == ()
