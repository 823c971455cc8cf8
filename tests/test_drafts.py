"""Drafts change no reply, and are sent where they pay."""

import itertools
import random
import shutil
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from checkpoints import EOS, QWEN3, edit_json, edit_tensors, make_checkpoint
from test_parity import lowered
from test_parity_cuda import logit_noise
from traces import SEQUENCES, load_reference, regrets
from transformers import TemperatureLogitsWarper, TopKLogitsWarper

import mobius
from mobius.exporter.runtime import drafts, pool
from mobius.exporter.runtime.bench import encode_prompts
from mobius.exporter.runtime.draft_costs import CPU, CUDA, SEEN, Costs, Kind
from mobius.exporter.runtime.draft_lookup import Lookup, best_length
from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.server import warmup

PAGED = ["paged-attention"]
POOL = {"engine": {"dynamic_batching": {"num_blocks": 64}}}
PROMPTS = [SEQUENCES[0][:243].tolist(), SEQUENCES[1].tolist()]  # the first reply crosses the page boundary at 256
COUNT = 40
LOOP = list(range(64, 75))  # "abcdefghijk"
KINDS = {"right": [7], "wrong": [0], "partly right": [3, 0, 6, 1, 7, 2, 5, 4]}  # right drafts of 7, round by round


@pytest.fixture(scope="module")
def package(case, tmp_path_factory):
    @cache
    def make(name, **options):
        out = tmp_path_factory.mktemp("package")
        mobius.export(case(name), out, features=PAGED, ep="cpu", **options)
        return out

    return make


def looping_checkpoint(folder, loop=LOOP):
    """A model in which each token of the loop sets the next."""

    def wire(tensors):
        for name in [name for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight", "head.weight"))]:
            tensors[name].zero_()
        tensors["lm_head.weight"][loop[1:] + loop[:1]] = tensors["model.embed_tokens.weight"][loop]

    edit_tensors(make_checkpoint(folder, **QWEN3, tie_word_embeddings=False), wire)
    return folder


def counts(engine):
    stats = engine.speculative_stats()
    return stats["draft_tokens_accepted"], stats["draft_tokens_proposed"]


def drafted(engine, prompts, sampling, guess, rights=(7,), length=7):
    """Replies, with `guess(prompt, reply)` as drafts. One is spoiled; those after it must go, though right."""
    replies, rights = {engine.submit(prompt, sampling): (prompt, []) for prompt in prompts}, itertools.cycle(rights)
    while engine.busy:
        last = {}
        for event in engine.step():
            replies[event.request][1].extend([event.token] * (event.token is not None))
            last[event.request] = event
        for request, event in last.items():
            prompt, reply = replies[request]
            if not event.finish and len(reply) + length < sampling.max_generated_tokens:
                tokens, right = [*guess(prompt, reply), *[EOS] * length][:length], next(rights)
                engine.propose(request, [(token + (i == right)) % 320 for i, token in enumerate(tokens)])
    return [reply for _, reply in replies.values()]


@pytest.mark.parametrize(
    "name", ["qwen3-64", "mistral", "mistral-page-window", "int8", "deepseek-v3", "qwen3.5", "qwen3.5-mtp"]
)
def test_greedy_replies_are_the_same_whatever_the_drafts(case, package, name, tmp_path):
    folder = lowered(case("mistral"), tmp_path, features=PAGED, kv_cache="int8") if name == "int8" else package(name)
    engine = drafts.start(folder, False, POOL)
    plain = dict(zip(map(tuple, PROMPTS), engine.generate(PROMPTS, Sampling(COUNT)), strict=True))
    assert len(plain[tuple(PROMPTS[0])]) > 256 - 243 + 8
    assert counts(engine) == (0, 0)
    for kind, rights in KINDS.items():
        engine = drafts.start(folder, False, POOL)
        replies = drafted(engine, PROMPTS, Sampling(COUNT), lambda p, reply: plain[tuple(p)][len(reply) :], rights)
        assert replies == list(plain.values()), kind
        stats = engine.speculative_stats()
        seen = {n for n, rounds in enumerate(stats["acceptance_length_histogram"]) if rounds}
        assert seen >= set(rights) if kind != "wrong" else seen == {0}, kind
        # The page that the drafts filled is now in the prefix cache, and must hold no rejected token.
        known = plain[tuple(PROMPTS[0])]
        assert engine.generate([PROMPTS[0] + known[:16]], Sampling(5)) == [known[16:21]]


def check_near_ties(source, folder, bound):
    """The drafts are an undrafted Engine's continuation, so they stay right after a reply has parted at a near tie."""
    model, plain, known = load_reference(source), drafts.start(folder, False, POOL), []

    def guess(prompt, reply):
        tokens = prompt + reply
        if not any(x[: len(tokens)] == tokens for x in known):
            known.append(tokens + plain.generate([tokens], Sampling(COUNT))[0])
        return next(x for x in known if x[: len(tokens)] == tokens)[len(tokens) :]

    engine, batches = drafts.start(folder, False, POOL), (PROMPTS[1:], PROMPTS[:1], PROMPTS)
    for kind, rights in KINDS.items():
        before, prompts = counts(engine), list(itertools.chain(*batches))
        replies = [reply for batch in batches for reply in drafted(engine, batch, Sampling(COUNT), guess, rights)]
        accepted, proposed = (now - then for now, then in zip(counts(engine), before, strict=True))
        low, high = {"right": (0.4, 1), "wrong": (0, 0.02), "partly right": (0.2, 0.7)}[kind]
        assert low <= accepted / proposed <= high, kind
        found = torch.cat([regrets(model, *pair) for pair in zip(prompts, replies, strict=True)])
        assert found.max() <= bound, kind
        assert (found == 0).float().mean() >= 0.85, kind


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(
    ("name", "block_size"),
    [
        *((name, None) for name in ["qwen3-64", "mistral", "mistral-page-window", "deepseek-v3", "qwen3.5"]),
        ("mistral-page-window", 32),  # a reply leaves the attention node that has no window
    ],
)
def test_on_cuda_drafts_change_only_near_ties(case, name, block_size, dtype, tmp_path):
    mobius.export(case(name), tmp_path, features=PAGED, dtype=dtype, block_size=block_size)
    check_near_ties(case(name), tmp_path, logit_noise(case(name), dtype))


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "window"), [("f16", None), ("f16", 7), ("bf16", 7)])
def test_on_cuda_drafts_change_only_near_ties_with_an_int8_cache(dtype, window, tmp_path):
    """This geometry reaches the fast decode kernel. The bound is that of the undrafted test of such a cache."""
    source = make_checkpoint(tmp_path / "source", "mistral", head_dim=128, num_attention_heads=8, sliding_window=window)
    mobius.export(source, tmp_path / "out", features=PAGED, kv_cache="int8", dtype=dtype)
    check_near_ties(source, tmp_path / "out", 0.2)


@torch.no_grad()
def chances(model, prompt, temperature):
    """Of each reply of four tokens, with a top_k of 3."""
    found = {(): 1.0}
    for _ in range(4):
        logits = model(torch.tensor([[*prompt, *reply] for reply in found])).logits[:, -1]
        rows = TopKLogitsWarper(3)(None, TemperatureLogitsWarper(temperature)(None, logits)).softmax(-1)
        found = {
            (*reply, token): chance * row[token].item()
            for (reply, chance), row in zip(found.items(), rows, strict=True)
            for token in row.nonzero()[:, 0].tolist()
        }
    return found


@pytest.mark.parametrize("ep", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_sampled_replies_keep_their_distribution(case, ep, tmp_path):
    """The drafts are the likeliest tokens, so accepting them too readily, or too seldom, shows."""
    source, prompt, draws = case("qwen3-16"), [7, 8, 108], 3000  # no near tie at the edge of top_k
    mobius.export(source, tmp_path, features=PAGED, ep=ep, dtype="f16" if ep == "cuda" else "f32")
    engine, model, seen = Engine(tmp_path, POOL), load_reference(source), Counter()
    expected = chances(model, prompt, 0.7)
    likeliest = {reply[0]: reply[1:] for reply in sorted(expected, key=expected.get)}
    for seed in range(draws):
        sampling = Sampling(4, temperature=0.7, top_k=3, seed=seed)
        seen[tuple(drafted(engine, [prompt], sampling, lambda _, reply: likeliest[reply[0]], length=2)[0])] += 1

    def p_value(chances):
        chi2 = sum((seen[reply] - draws * chance) ** 2 / (draws * chance) for reply, chance in chances.items())
        return torch.special.gammaincc(torch.tensor((len(chances) - 1) / 2), torch.tensor(chi2 / 2))

    accepted, proposed = counts(engine)
    assert 0.2 * proposed < accepted < 0.8 * proposed == 0.8 * 2 * draws
    assert p_value(expected) > 1e-3
    assert p_value(chances(model, prompt, 1.2)) < 1e-6


def looked_up(tokens):
    lookup = Lookup()
    lookup.follow(tokens)
    return lookup


def test_lookup_continues_the_latest_of_the_longest_matches():
    assert looked_up([1, 2, 3, 4, 9, 2, 3, 5, 6, 3, 7, 2, 3]).guess(3) == [5, 6, 3]
    assert looked_up([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3]).guess(2) == [4, 9]
    assert looked_up([0xD800, 248_000, 0xD800]).guess(5) == [248_000, 0xD800, 248_000, 0xD800, 248_000]
    assert (looked_up([5]).matched, len(looked_up([5]).guess(7))) == (0, 7)


def chosen(lookups, device, room):
    return best_length(lookups, Costs(device, 7).up_to(room, Kind(len(lookups), 0, False)))


def test_lookup_backs_off_by_batch_and_by_its_record_and_recovers():
    copying, chatting = looked_up([*range(50), *range(20)]), looked_up(range(50))
    assert chosen([copying], CUDA, 7) == chosen([copying, copying, copying, chatting], CUDA, 7) == 7
    assert chosen([copying, chatting, chatting, chatting], CUDA, 7) == chosen([chatting], CUDA, 7) == 0
    assert (chosen([copying], CUDA, 6), chosen([copying], CPU, 6)) == (0, 3)
    # Among eight tokens in random order, short matches abound and mean nothing.
    tokens, lookup, lengths = random.Random(0).choices(range(8), k=2000), Lookup(), []
    tokens += tokens[:40]
    for end in range(1700, len(tokens)):
        lookup.follow(tokens[:end])
        lengths.append(chosen([lookup], CUDA, 7))
    assert lengths[:300].count(7) < 30
    assert lengths[-25:] == [7] * 25


@pytest.mark.parametrize(("batch", "sampled", "cheap"), [(1, False, 1.05), (1, True, 1.39), (4, False, 1.53)])
def test_only_a_lone_greedy_request_may_count_on_cheap_drafts(batch, sampled, cheap):
    for seconds, expected in ((1.05, cheap), (3, 3)):
        costs, kind = Costs(CUDA, 7), Kind(batch, 0, sampled)
        for _ in range(SEEN):
            costs.record(kind, 0, 1)
            costs.record(kind, 7, seconds)
        assert costs.up_to(7, kind) == {7: pytest.approx(expected)}


def test_on_a_gpu_drafts_follow_what_steps_of_their_kind_have_cost(tmp_path, monkeypatch):
    """By this clock, drafts cost far more after a long prompt, and the first runs of each kind of step stall."""
    now, seen, step, costs = [0.0], Counter(), Engine.step, {1100: 10, 100: 1.05}

    def timed(self):
        before, events = counts(self)[1], step(self)
        seen[length, (drafted := counts(self)[1] > before)] += 1
        now[0] += (70 if seen[length, drafted] < 3 else 1) * (costs[length] if drafted else 1)
        return events

    monkeypatch.setattr(Engine, "step", timed)
    monkeypatch.setattr(drafts, "CPU", CUDA)
    monkeypatch.setattr(drafts, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    edit_json(looping_checkpoint(tmp_path / "source") / "config.json", max_position_embeddings=2048)
    mobius.export(tmp_path / "source", tmp_path / "out", features=PAGED, ep="cpu")
    engine = drafts.start(tmp_path / "out", True)
    for length in costs:  # the loop's first turn is new, and takes plain steps
        assert engine.generate([[0] * length + LOOP[-1:]], Sampling(110)) == [LOOP * 10]
    assert seen[1100, True] == SEEN
    assert seen[100, True] > 2 * SEEN


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    """A package, and a prompt whose reply goes on repeating it."""
    folder = tmp_path_factory.mktemp("looping")
    mobius.export(looping_checkpoint(folder / "source"), folder / "out", features=PAGED, ep="cpu", block_size=16)
    return folder / "out", LOOP * 20


@pytest.mark.parametrize(("device", "batch", "searches", "most"), [(CUDA, 2, 5, 7), (CUDA, 1, 10, 7), (CPU, 2, 10, 3)])
def test_a_gpu_batch_with_no_guess_searches_in_every_other_step(looping, device, batch, searches, most, monkeypatch):
    monkeypatch.setattr(drafts, "CPU", device)
    engine, lengths = drafts.start(looping[0], True), []
    guess = engine.guess
    engine.guess = lambda turns, *rest: lengths.append(len(turns[0].tokens)) or guess(turns, *rest)
    assert engine.generate([LOOP[-1:]] * batch, Sampling(66)) == [LOOP * 6] * batch
    assert sum(length <= len(LOOP) for length in lengths) == searches  # the loop's first turn has no match
    assert max(b - a for a, b in itertools.pairwise(lengths)) == most + 1  # no search is skipped after drafts


@pytest.mark.parametrize(
    ("changes", "search", "allowed"),
    [
        ({}, {}, True),
        ({"seed": 1, "temperature": 0}, {}, True),
        ({"temperature": 0.01}, {}, True),
        ({"min_generated_tokens": 10}, {}, True),
        ({"repetition_penalty": 1}, {"repetition_penalty": 1.05}, True),
        ({"min_generated_tokens": COUNT}, {}, False),
        ({"repetition_penalty": 0.9}, {}, False),
        ({}, {"repetition_penalty": 0.9}, False),
        ({}, {"no_repeat_ngram_size": 300}, False),
        ({"json_schema": '{"type": "array", "items": {"const": 1}, "minItems": 99}'}, {}, False),
        ({"temperature": 0.01, "top_k": 0}, {}, False),
        ({}, {"do_sample": True, "temperature": 0.01, "top_k": 0, "top_p": 0.9}, False),
        ({"temperature": 0.01, "seed": 0}, {}, False),
    ],
    ids=str,
)
def test_a_request_keeps_its_settings_and_gets_drafts_only_if_they_allow(looping, changes, search, allowed, tmp_path):
    folder = shutil.copytree(looping[0], tmp_path / "out")
    edit_json(folder / "genai_config.json", search=search)
    engine, sampling = drafts.start(folder, True), Sampling(COUNT, **changes)
    assert engine.generate([looping[1]], sampling) == Engine(folder).generate([looping[1]], sampling)
    assert counts(engine)[0] > 10 if allowed else counts(engine) == (0, 0)


def test_a_batch_gets_drafts_of_one_length_and_only_while_it_is_small(looping, monkeypatch):
    folder, prompt = looping
    for batch in (drafts.MAX_BATCH, drafts.MAX_BATCH + 1):
        engine, prompts, steps = drafts.start(folder, True), [prompt[: 200 - i] for i in range(batch)], []
        monkeypatch.setattr(
            engine, "propose", lambda *x, e=engine, s=steps: s[-1].append(len(x[1])) or Engine.propose(e, *x)
        )
        monkeypatch.setattr(engine, "step", lambda e=engine, s=steps: s.append([]) or drafts.LookupEngine.step(e))
        assert engine.generate(prompts, Sampling(COUNT)) == Engine(folder).generate(prompts, Sampling(COUNT))
        assert all(len(set(lengths)) <= 1 for lengths in steps)
        assert max(map(len, steps)) == batch if batch <= drafts.MAX_BATCH else not any(steps[: COUNT - 1])


@pytest.mark.parametrize("name", ["looping", "qwen3.5-mtp"])
def test_drafts_need_no_more_blocks_than_are_reserved(package, looping, name):
    """Each request ends exactly at the end of its last block, and together they fill the pool."""
    folder = package(name, block_size=16) if "mtp" in name else looping[0]
    engine, room = pool.load(
        folder, True, {"engine": {"dynamic_batching": {"num_blocks": 32, "prefix_caching": False}}}
    )
    length = room.blocks // 2 * 16 + 1
    prompts = [looping[1][:40]] * 2
    assert 2 * room.blocks_for(length) == room.blocks
    replies = engine.generate(prompts, Sampling(length - 40))
    assert replies == drafts.start(folder, False).generate(prompts, Sampling(length - 40))
    assert [len(reply) for reply in replies] == [length - 40] * 2
    assert counts(engine)[1] > 100
    assert engine.speculative_stats()["mtp_failures"] == 0


def test_a_head_drafts_unless_it_is_turned_off_or_a_request_has_a_seed(package):
    folder, seeded = package("qwen3.5-mtp"), Sampling(12, temperature=1, seed=5)
    on, off = drafts.start(folder, True), drafts.start(folder, False)
    on.submit([4, 5], Sampling(6))
    request = on.submit([1, 2, 3], seeded)
    assert [[event.token for event in on.run() if event.request is request]] == off.generate([[1, 2, 3]], seeded)
    assert counts(on) == (0, 0)
    assert on.generate(PROMPTS, Sampling(12)) == off.generate(PROMPTS, Sampling(12))
    assert counts(on)[1] > 0 == counts(off)[1] == off.speculative_stats()["draft_forward_passes"]


def test_without_its_head_a_hybrid_package_has_a_prefix_cache_again(package):
    large_steps = {"engine": {"dynamic_batching": {"max_scheduled_tokens": 8192}}}  # as on CUDA
    engine, hits = drafts.start(package("qwen3.5-mtp"), False, large_steps), []
    for _ in range(2):
        engine.submit(PROMPTS[0] * 3, Sampling(1))
        hits += [event.cached_prompt_tokens for event in engine.run()]
    assert hits == [0, 512]


def test_a_package_that_cannot_check_drafts_gets_none(looping, tmp_path):
    mobius.export(looping[0].with_name("source"), tmp_path, ep="cpu")
    engine = drafts.start(tmp_path, True)
    assert engine.generate([looping[1]], Sampling(COUNT)) == Engine(looping[0]).generate([looping[1]], Sampling(COUNT))
    assert counts(engine) == (0, 0)


@pytest.mark.parametrize("name", ["qwen3-64", "qwen3.5-mtp"])
def test_warm_up_runs_each_shape_with_drafts_for_the_whole_batch(package, name, monkeypatch):
    engine, _ = pool.load(package(name, block_size=16), True)
    step, seen = Engine.step, Counter()

    def counted(self):
        before, events = counts(self)[1], step(self)
        seen[len({event.request for event in events}), counts(self)[1] - before] += 1
        return events

    monkeypatch.setattr(Engine, "step", counted)
    warmup.warm_up(engine, [(1, 1), (3, 129), (6, 1)])
    lengths = {1: [4], 3: [4], 6: [4]} if "mtp" in name else {1: [0, *CPU.lengths], 3: [0, *CPU.lengths], 6: [0]}
    assert all(seen[batch, batch * n] >= warmup.STEPS for batch in lengths for n in lengths[batch]), seen
    assert not engine.busy


@pytest.mark.parametrize("ep", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_real_model_quotes_in_far_fewer_steps_and_stops_where_it_would(smollm2, ep, tmp_path):
    """The reply ends as the prompt's message does, so the end-of-sequence token is among the drafts."""
    mobius.export(smollm2, tmp_path, features=PAGED, ep=ep)
    text = "The ferry leaves at nine, and the last one comes back at a quarter past six unless the wind is too strong."
    prompts = encode_prompts(tmp_path, [f"Repeat this sentence exactly: {text}"])
    engine = drafts.start(tmp_path, True, POOL)
    [plain] = engine.generate(prompts, Sampling(64, temperature=0.01, seed=0))
    assert counts(engine) == (0, 0)
    for sampling in (Sampling(64), Sampling(64, temperature=0.01)):
        before = counts(engine)[0]
        assert engine.generate(prompts, sampling) == [plain]
        assert counts(engine)[0] - before > len(plain) / 2
    shutil.rmtree(tmp_path)
