"""`mobius serve` as its users meet it: a process on loopback, called with OpenAI's client."""

import asyncio
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import torch
from checkpoints import EOS, QWEN3, edit_json, edit_tensors, make_checkpoint
from click.testing import CliRunner
from commands import MOBIUS
from prometheus_client.parser import text_string_to_metric_families
from test_drafts import looping_checkpoint
from traces import load_reference
from transformers import AutoTokenizer

import mobius
from mobius.exporter.cli import main
from mobius.exporter.runtime.drafts import start
from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.runtime.pool import Pool, load
from mobius.exporter.runtime.text import Text
from mobius.exporter.server import app, bodies, scheduler, warmup
from mobius.exporter.server.orders import Model

BLOCKS, SLOTS, KEY, SECRET = 24, 8, "s3-key", "my-private-prompt"
LONGEST = BLOCKS * 16 + 1
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
JSON = {"Content-Type": "application/json"}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client says so of /v1/completions


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    def client(self, kind=openai.OpenAI, key=KEY):
        return kind(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0, timeout=120)

    def send(self, path, body=None, headers=JSON):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("POST" if body else "GET", path, json.dumps(body) if type(body) is dict else body, headers)
        return connection

    def call(self, *arguments, **options):
        response = self.send(*arguments, **options).getresponse()
        return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return sum(s.value for f in families for s in f.samples if (s.name, s.labels) == (f"mobius_{name}", labels))

    def wait_for(self, **values):
        for _ in range(3000):
            if (found := {name: self.metric(name) for name in values}) == values:
                break
            time.sleep(0.01)
        assert found == values

    @property
    def engine(self):
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    @contextmanager
    def paused(self):
        os.kill(self.engine, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.engine, signal.SIGCONT)


@contextmanager
def serving(package, log, *options, key=""):
    command = [*MOBIUS, "serve", package, "--port", "0", "--name", "m", *options]
    env = {**os.environ, "MOBIUS_API_KEY": key}
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=env, start_new_session=True)
    with process:
        try:
            ready = re.fullmatch(rb"Serving m at http://127.0.0.1:(\d+)/v1\n", process.stdout.readline())
            assert ready, log.read_text()
            yield Server(process, int(ready[1]), log)
        finally:
            process.kill()
    assert SECRET not in log.read_text() and "Traceback" not in log.read_text()


def edit_pool(package, **changes):
    engine = json.loads((package / "genai_config.json").read_text())["engine"]
    edit_json(package / "genai_config.json", engine={"dynamic_batching": engine["dynamic_batching"] | changes})


@pytest.fixture(scope="module")
def checkpoint(case):
    return case("qwen3-16")


@pytest.fixture(scope="module")
def package(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    mobius.export(checkpoint, folder, features=["paged-attention"], ep="cpu", block_size=16, max_batch_size=SLOTS)
    edit_pool(folder, num_blocks=BLOCKS)
    return folder


@pytest.fixture(scope="module")
def server(package, tmp_path_factory):
    with serving(package, tmp_path_factory.mktemp("log") / "log") as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


@pytest.fixture(scope="module")
def expected(checkpoint, tokenizer):
    """transformers' greedy text of exactly that many tokens, but for a last character that is incomplete."""
    model = load_reference(checkpoint)

    def generate(prompt, count, **options):
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, **options}
        reply = model.generate(torch.tensor([prompt]), pad_token_id=EOS, **options)[0, len(prompt) :]
        return tokenizer.decode(reply, skip_special_tokens=True).rstrip("\ufffd")

    return generate


def complete(server, prompt=(1, 2, 3), **options):
    body = {"ignore_eos": True, "max_tokens": 24, **options}
    return server.client().completions.create(model="m", prompt=list(prompt), extra_body=body)


def test_chat_gives_the_greedy_text_whole_and_streamed(server, tokenizer, expected):
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    create = server.client().chat.completions.create
    options = {"model": "m", "max_completion_tokens": 40, "extra_body": {"min_tokens": 40}}
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "user": "u", "seed": None, "top_p": 0.5}
    whole = create(messages=HELLO, temperature=0, **options, **neutral)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, last = create(messages=parts, stream=True, stream_options={"include_usage": True}, **options)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert whole.choices[0].message.content == streamed == expected(prompt, 40)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert whole.usage == last.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 40)
    assert [(model.id, model.max_model_len) for model in server.client().models.list()] == [("m", LONGEST)]


def test_sampling_options_take_effect(server, expected):
    def text(**options):
        return complete(server, **options).choices[0].text

    greedy = expected([1, 2, 3], 24)
    assert text(temperature=1, seed=-7) == text(temperature=1, seed=-7) != text(temperature=1, seed=8)
    assert text(temperature=1) != text(temperature=1)
    assert text(top_p=0.9, seed=1) != greedy != text(top_k=40, seed=1)
    assert text(temperature=2, top_k=1) == text(temperature=2, top_p=0) == text(temperature=1e-40) == greedy
    assert text(temperature=2, top_p=0.001, top_k=-1) == greedy
    assert text(repetition_penalty=0.5) == expected([1, 2, 3], 24, repetition_penalty=0.5) != greedy


def test_lifting_top_k_keeps_top_p(server):
    def first_tokens(top_k):
        options = {"max_tokens": 1, "temperature": 1, "top_p": 0.1, "top_k": top_k}
        return {complete(server, seed=seed, **options).choices[0].text for seed in range(60)}

    assert first_tokens(0) == first_tokens(-1) == first_tokens(320)


def test_a_seed_holds_across_the_stretches_of_an_open_ended_reply(server):
    first, second = (complete(server, [1] * 200, max_tokens=None, temperature=1, seed=2**64 - 1) for _ in range(2))
    assert first.choices == second.choices
    assert (first.choices[0].finish_reason, first.usage.total_tokens) == ("length", LONGEST)


def schema(**values):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": values}}}


@pytest.mark.parametrize(
    ("options", "word"),
    [
        *(({name: 2}, name) for name in ("n", "presence_penalty", "top_logprobs", "made_up")),
        ({"logprobs": True}, "logprobs"),
        ({"stream_options": {"made_up": True}}, "made_up"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 321, "temperature": 1, "stream": True}, "top_k"),
        ({"max_tokens": LONGEST}, "max_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"stop": [""]}, "stop"),
        ({"tools": TOOLS}, "template"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": SECRET, "content": SECRET}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "'text'"),
        ({"messages": [{"role": "user", "content": SECRET * 30}]}, f"1 to {LONGEST - 1}"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "JSON"),
        (schema(type="array", uniqueItems=True), "uniqueItems"),
        (schema(type="array", maxItems=10_001), "maxItems"),
        (schema(enum=["日本語"]), "ASCII"),
        (schema(const={"title": "café"}), "ASCII"),
        (schema(type="string", pattern=r"^\u6f22$"), "ASCII"),
        (schema(**{"$ref": "#"}), "no way to finish"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(server, options, word):
    status, text = server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": SECRET}], **options})
    assert status == 400
    assert word in json.loads(text)["error"]["message"]


def test_bad_bodies_leave_the_server_healthy(server):
    for prompt in ([320], [-1], [True], [1.0], "", [], ["a", "b"], {}):
        assert server.call("/v1/completions", {"prompt": prompt})[0] == 400
    assert server.call("/v1/completions", {"prompt": "a", "logprobs": 0})[0] == 400
    assert server.call("/v1/completions", {"prompt": "a", "model": "other"})[0] == 404
    for body in (SECRET, "[]", "[" * 100_000, b"\xff"):
        assert server.call("/v1/completions", body)[0] == 400
    assert server.call("/v1/completions", {"prompt": "a" * 2**20})[0] == 413
    assert server.call("/v1/completions", iter([b" " * 2**19] * 3))[0] == 413
    assert server.call("/v1/completions", {"prompt": [[319]], "max_tokens": 1})[0] == 200


def test_an_unexpected_error_is_logged_without_its_message(caplog):
    try:
        {}[SECRET]
    except KeyError as error:
        answer = app._api_error(error)
    assert answer.status == 500
    assert "KeyError" in caplog.text and SECRET not in caplog.text + answer.json


def test_a_web_page_cannot_use_a_server_with_no_key(server):
    body = {"prompt": "a", "max_tokens": 1}
    for header, status in [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]:
        assert server.call("/v1/completions", body, JSON | header)[0] == status
    assert server.call("/metrics", headers={"Host": "page.example"})[0] == 403


def test_a_schema_holds_even_for_random_weights(server):
    fields = {"ok": {"type": "boolean", "description": "¿sí?"}, "n": {"enum": [3, 5]}}
    wanted = schema(type="object", properties=fields, required=["ok", "n"], additionalProperties=False)
    [choice] = server.client().chat.completions.create(model="m", messages=HELLO, temperature=1, **wanted).choices
    assert choice.finish_reason == "stop"
    assert json.loads(choice.message.content) in [{"ok": ok, "n": n} for ok in (True, False) for n in (3, 5)]
    reply = complete(server, ignore_eos=False, max_tokens=2, response_format={"type": "json_object"})
    assert reply.choices[0].text.startswith("{")


def test_a_failing_grammar_does_not_stall_the_others(server, expected):
    many = [{"type": "object", "properties": {f"k{i}": {"const": i}}, "required": [f"k{i}"]} for i in range(3000)]
    with server.paused():
        bad = server.send("/v1/completions", {"prompt": "a", "max_tokens": 30, **schema(anyOf=many)})
        good = server.send("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 200, "ignore_eos": True})
        server.wait_for(requests_open=2)
    assert bad.getresponse().status == 500
    assert json.load(good.getresponse())["choices"][0]["text"] == expected([1, 2, 3], 200)


def test_overload_with_disconnects_gives_each_its_own_answer(server, expected):
    """Over ten times the pool at once. The last jobs have no max_tokens, and each grows to fill the whole pool."""
    jobs = [(list(range(i, i + 5 + 3 * i)), 20 + 2 * i) for i in range(12)] * 8 + [([i] * 200, None) for i in (70, 80)]
    assert sum(len(prompt) + (count or 0) for prompt, count in jobs) > 10 * LONGEST
    answers = {prompt[0]: expected(prompt, count or LONGEST - 200) for prompt, count in jobs[-14:]}

    async def ask(client, index, prompt, count):
        options = {"model": "m", "prompt": prompt, "max_tokens": count, "extra_body": {"ignore_eos": True}}
        if index % 5 == 0:
            async with await client.completions.create(**options, stream=True) as stream:
                assert answers[prompt[0]].startswith((await anext(stream)).choices[0].text)
        else:
            assert (await client.completions.create(**options)).choices[0].text == answers[prompt[0]]

    async def flood():
        async with server.client(openai.AsyncOpenAI) as client:
            await asyncio.gather(*(ask(client, index, *job) for index, job in enumerate(jobs)))

    asyncio.run(flood())
    server.wait_for(requests_open=0, requests_running=0, requests_waiting=0, blocks_reserved=0, blocks=BLOCKS)
    assert complete(server, [5] * (LONGEST - 1), max_tokens=1).usage.total_tokens == LONGEST


def test_hundreds_queue_before_a_429_and_a_disconnect_frees_a_place(server):
    body, gone = {"prompt": "a", "max_tokens": 300, "ignore_eos": True}, server.metric("requests_total", status="499")
    tokens = server.metric("tokens_total", kind="completion")
    with server.paused():
        held = [server.send("/v1/completions", body | {"stream": bool(i % 2)}) for i in range(SLOTS + 512)]
        server.wait_for(requests_open=len(held))
        with pytest.raises(openai.RateLimitError):
            complete(server)
        for connection in held:
            connection.close()
        server.wait_for(requests_open=0)
    assert complete(server).usage.completion_tokens == 24
    server.wait_for(requests_running=0, requests_waiting=0, blocks_reserved=0)
    assert server.metric("requests_total", status="499") == gone + len(held)
    assert server.metric("tokens_total", kind="completion") == tokens + 24


def test_a_dynamic_package_is_served_and_sigterm_drains(checkpoint, expected, tmp_path):
    mobius.export(checkpoint, tmp_path / "out", ep="cpu")
    prompts = [[1, 2, 3], list(range(40)), [9]]
    with serving(tmp_path / "out", tmp_path / "log") as server:
        assert server.call("/v1/completions", {"prompt": "a", "temperature": 1, "seed": 1})[0] == 400
        guided = {"prompt": "a", "max_tokens": 9, **schema(const=True)}
        assert json.loads(server.call("/v1/completions", guided)[1])["choices"][0]["text"] == "true"
        engine = server.engine
        with server.paused():
            sent = [server.send("/v1/completions", {"prompt": p, "max_tokens": 20, "min_tokens": 20}) for p in prompts]
            server.wait_for(requests_open=3)
            os.killpg(server.process.pid, signal.SIGTERM)
            with pytest.raises(ConnectionError):
                for _ in range(3000):
                    server.call("/health")
                    time.sleep(0.01)
        assert [json.load(c.getresponse())["choices"][0]["text"] for c in sent] == [expected(p, 20) for p in prompts]
        assert server.process.wait(60) == 0
        assert not Path(f"/proc/{engine}").exists()


@pytest.mark.parametrize("fault", ["a failing step", "a crash"])
def test_a_failed_engine_fails_its_requests_and_health(package, fault, tmp_path):
    folder = shutil.copytree(package, tmp_path / "out")
    config = json.loads((folder / "genai_config.json").read_text())
    # The graph's rotary table ends at 1,024.
    edit_json(folder / "genai_config.json", model=config["model"] | {"context_length": 2048}, search={})
    edit_pool(folder, num_blocks=128)
    with serving(folder, tmp_path / "log") as server:
        assert server.call("/health")[0] == 200
        options = {"model": "m", "prompt": SECRET * 50, "stream": True, "extra_body": {"ignore_eos": True}}
        if fault == "a crash":
            os.kill(server.engine, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="Engine has failed"):
            list(server.client().completions.create(**options))
        assert server.call("/health")[0] == server.call("/v1/completions", {"prompt": "a"})[0] == 503
        assert "Fix:" in server.log.read_text()


def test_refusals_at_start(package, tmp_path, monkeypatch):
    monkeypatch.delenv("MOBIUS_API_KEY", raising=False)
    broken = shutil.copytree(package, tmp_path / "broken")
    (broken / "model.onnx").write_bytes(b"")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, code, word in [
            ([tmp_path, "--host", "0.0.0.0"], 2, "no API key"),
            ([tmp_path, "--host", "0.0.0.0", "--api-key", ""], 2, "API key"),
            ([tmp_path], 2, "genai_config.json"),
            ([package, "--port", taken.getsockname()[1]], 1, "Cannot listen"),
            ([broken, "--port", 0], 1, "could not load"),
        ]:
            result = CliRunner().invoke(main, ["serve", *map(str, arguments)])
            assert (result.exit_code, word in result.output) == (code, True), result.output


SCRIPT = ["<think>", "\nIs it", " wet?\n", "</think>", "\n\nOne mo", "ment ", "🌧", " \n<tool_", "call>\n{"]
SCRIPT += ['"name": "weather", ', '"arguments": {"city": "Oslo"}}\n', "</tool_call>"]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A model whose every token sets the next, so that it says SCRIPT after a chat prompt. The emoji is four tokens."""
    folder = make_checkpoint(tmp_path_factory.mktemp("scripted"), **QWEN3, tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([piece for piece in SCRIPT if piece.isascii()])
    tokenizer.chat_template = '{% if tools %}<tool_call>\n{"name": ...}{% endif %}' + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    chain = [token for piece in ["\n", *SCRIPT] for token in tokenizer.encode(piece)] + [EOS]

    def wire(tensors):
        for name in [name for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight", "head.weight"))]:
            tensors[name].zero_()
        tensors["lm_head.weight"][chain[1:]] = tensors["model.embed_tokens.weight"][chain[:-1]]

    edit_tensors(folder, wire)
    out = tmp_path_factory.mktemp("scripted-out")
    mobius.export(folder, out / "out", features=["paged-attention"], ep="cpu")
    with serving(out / "out", out / "log", key=KEY) as running:
        yield running


def test_reasoning_and_tool_calls_are_fields(scripted):
    chat = scripted.client().chat.completions
    whole = chat.create(model="m", messages=HELLO, tools=TOOLS)
    with chat.stream(model="m", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for [choice] in (whole.choices, streamed.choices):
        message, [call] = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("Is it wet?", "One moment 🌧")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        assert choice.finish_reason == "tool_calls"
        history = [*HELLO, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        [again] = chat.create(model="m", messages=history, tools=TOOLS, tool_choice="none").choices
        assert (again.message.content, again.finish_reason) == ("".join(SCRIPT[4:]).lstrip(), "stop")


@pytest.mark.parametrize(
    ("stop", "end", "tokens"), [("oment 🌧", "One m", 10), (["never", "it w"], "Is ", 3), ("call>!", "</tool_call>", 15)]
)
def test_stop_strings_match_across_tokens(scripted, stop, end, tokens):
    script, create = "".join(SCRIPT), scripted.client().completions.create
    whole, chunks = create(model="m", prompt="\n", stop=stop), create(model="m", prompt="\n", stop=stop, stream=True)
    assert whole.choices[0].text == "".join(c.choices[0].text for c in chunks) == script[: script.index(end)] + end
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("stop", tokens)


@pytest.mark.parametrize("options", [[], ["--no-draft"]], ids=str)
def test_drafts_leave_stops_limits_usage_and_streams_as_they_are(options, tmp_path):
    mobius.export(
        looping_checkpoint(tmp_path / "source"), tmp_path / "out", features=["paged-attention"], ep="cpu", block_size=16
    )
    edit_pool(tmp_path / "out", num_blocks=BLOCKS)
    prompt, endless = "abcdefghijk" * 3, "abcdefghijk" * 40
    with serving(tmp_path / "out", tmp_path / "log", *options) as server:
        create = server.client().completions.create
        for changes, length, tokens, finish in [
            *(({"max_tokens": n}, n, n, "length") for n in (1, 8, 9, 10, 30)),
            ({"stop": "de", "max_tokens": 99}, 3, 5, "stop"),
            ({"stop": "hijkabc", "max_tokens": 99}, 7, 14, "stop"),
            ({"max_tokens": None}, LONGEST - 33, LONGEST - 33, "length"),  # in several stretches, to the pool's end
        ]:
            whole = create(model="m", prompt=prompt, **changes)
            streaming = {"stream": True, "stream_options": {"include_usage": True}}
            *chunks, last = create(model="m", prompt=prompt, **changes, **streaming)
            assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == endless[:length]
            assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == finish
            assert whole.usage.completion_tokens == last.usage.completion_tokens == tokens
        server.wait_for(requests_running=0, blocks_reserved=0)
        assert server.metric("drafted_tokens") == 0 if options else server.metric("drafted_tokens") > 500


def test_a_package_with_a_head_is_served_under_overload(case, tmp_path):
    mobius.export(case("qwen3.5-mtp"), tmp_path / "out", features=["paged-attention"], ep="cpu", block_size=16)
    edit_pool(tmp_path / "out", num_blocks=BLOCKS)
    prompts, text = [[i] * (9 + i) for i in range(10)], Text(tmp_path / "out")
    plain = start(tmp_path / "out", False)
    replies = [plain.generate([prompt], Sampling(40))[0] for prompt in prompts]
    with serving(tmp_path / "out", tmp_path / "log") as server:
        assert server.metric("blocks") < BLOCKS  # the head's cache takes its share
        with server.paused():
            sent = [server.send("/v1/completions", {"prompt": prompt, "max_tokens": 40}) for prompt in prompts]
            server.wait_for(requests_open=len(sent))
        answers = [json.load(connection.getresponse())["choices"][0]["text"] for connection in sent]
    assert answers == ["".join(map(text.decoder(), reply)) for reply in replies]


def test_a_key_guards_all_but_health(scripted):
    for header in ({}, *({"Authorization": value} for value in (KEY, f"Bearer {KEY}x", "Bearer é", f"Basic {KEY}"))):
        assert scripted.call("/v1/completions", {"prompt": "a"}, JSON | header)[0] == 401
        assert scripted.call("/metrics", headers=header)[0] == 401
    assert scripted.call("/health")[0] == 200
    assert scripted.call("/metrics", headers={"Authorization": f"Bearer {KEY}", "Host": "gpu.example"})[0] == 200


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3"])
def test_a_history_with_tools_is_rendered_as_transformers_does(package, tokenizer, shared, family, tmp_path):
    template = (shared / "tokenizers" / "templates" / f"{family}.jinja").read_text()
    folder = shutil.copytree(package, tmp_path / "out")
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    (folder / "chat_template.jinja").write_text(template)

    def history(role, arguments, content):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        said = {"role": "assistant", "content": content, "reasoning_content": "Hm.", "tool_calls": [call]}
        return [{"role": role, "content": "Be brief."}, *HELLO, said, {"role": "tool", "content": "Rain"}]

    options = {"enable_thinking": False}
    body = bodies.Chat(
        messages=history("developer", '{"city":"Tromsø"}', None), tools=TOOLS, chat_template_kwargs=options
    )
    options |= {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
    wanted = tokenizer.apply_chat_template(history("system", {"city": "Tromsø"}, ""), TOOLS, **options)
    assert Model(folder, "m").order(body, 4096).prompt == wanted


def test_open_ended_requests_share_the_pool(package):
    queue = scheduler.Scheduler(*load(package))
    order = Model(package, "m").order(bodies.Completion(prompt="abc", ignore_eos=True), LONGEST)
    queue.waiting.extend(scheduler.Job(i, order.prompt, order.sampling, order.open_ended) for i in range(6))
    assert queue.step()["load"] == {"running": 4, "waiting": 2, "reserved": 20}
    queue.cancel(0)
    queue.cancel(5)
    assert queue.step()["load"] == {"running": 4, "waiting": 0, "reserved": 20}


def test_a_pool_larger_than_the_context_is_counted_in_full(package, tmp_path):
    folder = shutil.copytree(package, tmp_path / "out")
    edit_pool(folder, num_blocks=300)
    engine, pool = load(folder)
    assert (pool, engine.max_length) == (Pool(SLOTS, 300, 16), 1024)


def test_warm_up_captures_what_matters_first():
    shapes = warmup.shapes(Pool(64, 1000, 256), 40960)
    assert shapes[:8] == [(1, 1), (1, 2049), (1, 4097), (1, 8193), (1, 16385), (1, 32769), (64, 1), (2, 1)]
    assert {batch for batch, _ in shapes} == set(range(1, 65))


def test_warm_up_decodes_at_each_shape_that_fits(package, monkeypatch):
    engine, pool = load(package)
    shapes, sizes = warmup.shapes(pool, engine.max_length), []
    assert {length for _, length in shapes} == {1, 129, 257}
    monkeypatch.setattr(engine, "step", lambda: sizes.append(len(events := Engine.step(engine))) or events)
    warmup.warm_up(engine, shapes)
    assert [size for size in sizes if size][:-2] == [size for batch, _ in shapes for size in [1] + [batch] * 4]
    assert not engine.busy


def test_warm_up_reads_prompts_of_each_size_that_stalls(package, monkeypatch):
    (engine, _), prompts = load(package), []
    monkeypatch.setattr(engine, "submit", lambda x, how: prompts.append(x) or Engine.submit(engine, x, how))
    warmup.warm_prefill(engine)
    assert list(map(len, prompts)) == [*range(2, 64), *range(64, LONGEST - 1, 32), LONGEST - 1]
    assert len({prompt[0] for prompt in prompts}) == len(prompts)  # or the prefix cache would shorten their steps


def test_warm_up_reaches_the_largest_step_within_the_vocabulary():
    prompts, known = [], SimpleNamespace(max_scheduled_tokens=4096)
    engine = SimpleNamespace(capabilities=known, max_length=40960, config={"model": {"vocab_size": 64}})
    engine.generate = lambda batch, _: prompts.extend(batch)
    warmup.warm_prefill(engine)
    assert list(map(len, prompts[-4:])) == [992, 1024, 2048, 4096]
    assert max(map(max, prompts)) < 64


def test_a_real_model_answers_served_and_in_plain_genai(smollm2, tmp_path):
    mobius.export(smollm2, tmp_path / "out", features=["paged-attention"], ep="cpu")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(tmp_path / "out", tmp_path / "log") as server:
        [choice] = server.client().chat.completions.create(model="m", messages=question).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    page = (Path(__file__).parents[1] / "docs" / "serving.md").read_text()
    snippet = page.split("## Without mobius")[1].split("```python")[1].split("```")[0]
    script = f"import sys; sys.modules['mobius'] = None{snippet}"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == choice.message.content


@pytest.mark.cuda
def test_a_real_model_answers_on_cuda(smollm2, tmp_path):
    mobius.export(smollm2, tmp_path / "out", features=["paged-attention"], max_batch_size=8)
    options = {"model": "m", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    with serving(tmp_path / "out", tmp_path / "log") as server:
        create = server.client().chat.completions.create
        assert server.metric("blocks") > 8192 // 256  # the pool, not the context
        assert "Paris" in create(**options).choices[0].message.content
        guided = create(**options, **schema(enum=["Oslo", "Paris"]))
        assert json.loads(guided.choices[0].message.content) in ("Oslo", "Paris")
        assert complete(server, [5] * 7000, max_tokens=None).usage.total_tokens == 8192
