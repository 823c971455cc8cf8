"""--draft: a second package guesses."""

import json
import shutil

import pytest
from checkpoints import EOS, QWEN3, make_checkpoint
from test_commands import invoke
from test_drafts import PAGED, POOL, PROMPTS, counts
from test_serve import serving
from traces import load_reference, regrets
from transformers import AutoTokenizer

import mobius
from mobius.exporter.runtime.draft_model import Drafter
from mobius.exporter.runtime.drafts import start
from mobius.exporter.runtime.engine import Engine, Sampling


@pytest.fixture(scope="module")
def folder(case, tmp_path_factory):
    """A paged package, the same model as a dynamic one, and an unrelated model with a larger padded vocabulary."""
    folder = tmp_path_factory.mktemp("pair")
    mobius.export(case("qwen3-128"), folder / "big", features=PAGED, ep="cpu")
    mobius.export(case("qwen3-128"), folder / "twin", ep="cpu")
    mobius.export(make_checkpoint(folder / "source", **QWEN3, vocab_size=640), folder / "stranger", ep="cpu")
    return folder


@pytest.mark.parametrize("ep", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_small_model_forgets_what_was_rejected(case, ep, tmp_path):
    """Whatever it guessed before, it goes on as transformers does from the tokens that it is given."""
    mobius.export(case("qwen3-128"), tmp_path, ep=ep, dtype="f16" if ep == "cuda" else "f32")
    drafter, model = Drafter(tmp_path), load_reference(case("qwen3-128"))
    model.lm_head.weight.data[EOS] = 0  # it never guesses the end of a reply
    for tokens in (PROMPTS[0] + PROMPTS[1], PROMPTS[0][:100], PROMPTS[0][:100], [5], PROMPTS[1]):
        for accepted in (0, 4, 1, 3, 4, 4, 2):
            drafts = drafter.guess(tokens, 4)
            assert regrets(model, tokens, drafts).max() <= (0.05 if ep == "cuda" else 0)
            tokens = [*tokens, *drafts[:accepted], 7]


def test_replies_are_the_same_with_a_good_drafter_and_a_bad_one_rests(folder):
    plain, found = Engine(folder / "big"), {}
    for name in ("twin", "stranger"):
        engine = start(folder / "big", folder / name, POOL)
        for prompts in (PROMPTS[:1], PROMPTS[1:], PROMPTS):
            assert engine.generate(prompts, Sampling(60)) == plain.generate(prompts, Sampling(60))
        found[name] = counts(engine)
    assert found["twin"][0] > max(60, 0.9 * found["twin"][1])
    assert 5 * found["stranger"][0] < found["stranger"][1] < 150  # with no rest, it would send over 400


def test_past_the_small_models_context_the_reply_goes_on_without_it(case, folder, tmp_path):
    mobius.export(case("qwen3-128"), tmp_path, ep="cpu", context_length=len(PROMPTS[1]) + 20)
    engine = start(folder / "big", tmp_path, POOL)
    assert engine.generate(PROMPTS[1:], Sampling(60)) == Engine(folder / "big").generate(PROMPTS[1:], Sampling(60))
    assert counts(engine)[0] > 8


def test_run_bench_and_serve_take_a_drafter(folder, tmp_path):
    big, option = folder / "big", ["--draft", folder / "twin"]
    reply = invoke("run", big, "Hello", "--max-tokens", 30, "--no-draft").stdout
    assert invoke("run", big, "Hello", "--max-tokens", 30, *option).stdout == reply
    (tmp_path / "prompts.json").write_text('{"prompts": ["Hello"]}')
    result = invoke("bench", big, *option, "--prompts", tmp_path / "prompts.json", "--concurrency", 1, "--json")
    assert json.loads(result.stdout)[0]["results"][0]["warm"]["drafted"] > 0.6
    with serving(big, tmp_path / "log", *option) as server:
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30}
        answer = json.loads(server.call("/v1/chat/completions", chat)[1])
        assert answer["choices"][0]["message"]["content"].strip() == reply.strip()
        assert server.metric("drafted_tokens") > 15


def test_a_pair_that_cannot_work_is_refused(case, folder, tmp_path):
    other = shutil.copytree(folder / "twin", tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(other)
    mobius.export(case("qwen3.5"), tmp_path / "hybrid", ep="cpu")
    mobius.export(case("qwen3-128"), tmp_path / "cuda")
    for big, options, words in [
        ("big", [other], "another tokenizer"),
        ("big", [folder / "big"], "is paged"),
        ("big", [tmp_path / "hybrid"], "recurrent state"),
        ("big", [tmp_path / "cuda"], "another device"),
        ("big", [tmp_path / "absent"], "no genai_config.json"),
        ("big", [folder / "twin", "--no-draft"], "contradict"),
        ("twin", [folder / "twin"], "cannot check drafts"),
    ]:
        result = invoke("run", folder / big, "Hello", "--draft", *options)
        assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
    assert invoke("serve", folder / "big", "--port", 0, "--draft", other).exit_code == 2
