"""A package's tokenizer gives transformers' ids and chat prompts, in og.Tokenizer and in our own Text."""

import codecs
import json
import os
import shutil
import subprocess
import sys
from functools import cache

import onnxruntime_genai as og
import pytest
from checkpoints import QWEN3, edit_json, make_checkpoint
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import mobius
from mobius.components.errors import Refused
from mobius.exporter import template_rewrite
from mobius.exporter.runtime.text import Text
from mobius.exporter.source import Source
from mobius.exporter.tokenizer import MAX_BYTES, prepare_tokenizer

TEXTS = [
    "Hello world, it's 2024 and we DON'T mind.",
    "你好，世界！今天天气很好。",
    "Emoji 😀 and a family 👨‍👩‍👧.",
    "def f(x):\n    return [x**2, 12345]  # ok\r\n\n\ty =  1\n",
    "<|im_start|>user\n<think>a</think><tool_call><|im_end|>\n",
]
HARD_TEXTS = [" leading space", "cafe\u0301", "a  \n  b", "", "<s>[INST] Hi</s> x<|user|>\n y<|endoftext|>"]
SCHEMA = {"type": "object", "properties": {"z": {"type": "string", "enum": ["a"]}, "a": {"type": "number"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": '"北京" <it\'s>', "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"z": "北京\n", "a": 1.5, "l": [True, None]}}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASK = said("user", "Weather?")
CHATS = [
    ([ASK], None),
    ([said("system", "Be brief. /no_think"), said("user", " 你好 😀\n"), said("assistant", "Hello "), ASK], None),
    ([ASK, said("assistant", "<think>\nHm.\n</think>\n\nSun."), ASK], None),
    ([ASK, said("assistant", "Sun.", reasoning_content="Hm."), ASK, said("assistant", "Rain."), ASK], None),
    ([ASK], TOOLS),
    ([ASK, said("assistant", "<think>Hm</think>So", tool_calls=[CALL, CALL]), *[said("tool", '{"t": 3}')] * 2], TOOLS),
    ([ASK, {"role": "assistant", "tool_calls": [CALL]}, said("tool", "3"), said("assistant", "3."), ASK], TOOLS),
]


def write(folder, **files):
    """A keyword's last underscore stands for the dot."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(text.encode())
    return folder


def prepare(folder, rows=200_000):
    return prepare_tokenizer(source := Source.locate(folder), rows, source.config())


def refusal(folder, rows=200_000):
    with pytest.raises(Refused) as caught:
        prepare(folder, rows)
    return str(caught.value)


class Package:
    """The tokenizer part of a package, as each of its readers sees it."""

    def __init__(self, checkpoint):
        self.reference = AutoTokenizer.from_pretrained(checkpoint)
        prepared = prepare(checkpoint)
        model = {"type": "decoder", "vocab_size": 200_000, "context_length": 8, "decoder": {"filename": "none"}}
        self.folder = write(checkpoint / "package", genai_config_json={"model": model})
        for name, content in prepared.files.items():
            (self.folder / name).write_bytes(content)
        self.notes, self.text, self.genai = prepared.notes, Text(self.folder), og.Tokenizer(str(self.folder))
        self.genai.update_options(add_special_tokens="true")

    def check_ids(self, in_genai=TEXTS):
        texts = TEXTS + HARD_TEXTS
        assert [self.text.encode(x) for x in texts] == [self.reference.encode(x) for x in texts]
        assert [self.genai.encode(x).tolist() for x in in_genai] == [self.reference.encode(x) for x in in_genai]

    def check_chats(self, chats=CHATS):
        for messages, tools in chats:
            options = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
            prompt = self.reference.apply_chat_template(messages, tokenize=False, **options)
            assert self.text.render_chat(messages, tools) == prompt
            assert self.text.encode_chat(messages, tools) == self.reference.apply_chat_template(messages, **options)
            given = {"tools": json.dumps(tools)} if tools else {}
            assert self.genai.apply_chat_template(json.dumps(messages), **given) == prompt


@cache
def trained(style):
    """A small tokenizer.json with the steps of a real family."""
    if style in ("mistral", "phi3"):
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        words = pre_tokenizers.Split(Regex(r"▁?\p{L}+|\p{N}"), "isolated")  # no piece mixes letters and other signs
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), words])
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256))]
        tokenizer.train_from_iterator([TEXTS[0], TEXTS[3]], trainers.BpeTrainer(special_tokens=pieces))
        values = json.loads(tokenizer.to_str())
        tokenizer = Tokenizer.from_str(json.dumps({**values, "added_tokens": values["added_tokens"][:3]}))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
        if style == "phi3":
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            tokenizer.pre_tokenizer = None
            tokenizer.add_special_tokens([AddedToken("<|user|>", rstrip=True)])
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        tokenizer.train_from_iterator(TEXTS + HARD_TEXTS[:3], trainer)
        tokenizer.add_special_tokens(["<|endoftext|>", "<s>", "</s>"])
        words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        steps = {
            "digits": [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer],
            "llama3": [
                pre_tokenizers.Split(Regex(words), "isolated"),
                pre_tokenizers.ByteLevel(False, use_regex=False),
            ],
        }
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps[style]), decoders.ByteLevel()
    if style != "digits":
        bos = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    return tokenizer.to_str(pretty=True)


def small(folder, style="llama3", model_type="llama", **config):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", **config}
    write(folder, config_json={"model_type": model_type}, tokenizer_json=trained(style), tokenizer_config_json=config)
    return folder


def as_merges(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    merges = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    return write(folder, vocab_json=model["vocab"], merges_txt=merges)


def size(style="llama3"):
    return Tokenizer.from_str(trained(style)).get_vocab_size()


def streamed(text, ids):
    return "".join(map(text.decoder(), ids))


# Published tokenizers


@pytest.fixture(scope="module")
def qwen3(shared, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("qwen3"), config_json={"model_type": "qwen3"})
    for path in (shared / "tokenizers/qwen3").iterdir():
        shutil.copyfile(path, folder / path.name)
    return Package(folder)


def test_qwen3_from_vocab_and_merges(qwen3):
    qwen3.check_ids()
    qwen3.check_chats()
    assert qwen3.notes == ()
    quick = {"enable_thinking": False, "add_generation_prompt": True}
    assert qwen3.text.render_chat([ASK], **quick) == qwen3.reference.apply_chat_template([ASK], tokenize=False, **quick)


def test_qwen2_5_from_vocab_and_merges(shared, tmp_path):
    write(tmp_path, config_json={"model_type": "qwen2"})
    for name in ("qwen3/vocab.json", "qwen3/merges.txt", "qwen2.5/tokenizer_config.json"):
        shutil.copy(shared / "tokenizers" / name, tmp_path)
    package = Package(tmp_path)
    package.check_ids()
    package.check_chats()


def test_smollm2(smollm2, tmp_path):
    package = Package(shutil.copytree(smollm2, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors")))
    package.check_ids()
    package.check_chats(CHATS[:-1])
    assert package.notes == ()


def test_a_qwen_export_is_small_and_loads_neither_transformers_nor_torch(qwen3, tmp_path):
    checkpoint = make_checkpoint(tmp_path / "in", **QWEN3, vocab_size=151_936, hidden_size=32, tie_word_embeddings=True)
    qwen3.reference.save_pretrained(checkpoint)
    script = """
import mobius, sys
mobius.export(sys.argv[1], sys.argv[2], ep="cpu")
assert not {"transformers", "torch", "onnxruntime"} & set(sys.modules)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, checkpoint, tmp_path / "out"])) * 1024 < 300e6
    tokenizer = og.Tokenizer(og.Model(str(tmp_path / "out")))
    assert [tokenizer.encode(x).tolist() for x in TEXTS] == [qwen3.reference.encode(x) for x in TEXTS]


def test_streaming_keeps_qwen_markup_and_split_characters(qwen3):
    reply = " <think>𠜎😀</think>\n<tool_call>{}</tool_call> \ufffd."
    ids = qwen3.reference.encode(reply)
    assert "" in map(qwen3.text.decoder(), ids)
    assert streamed(qwen3.text, [*ids, 151643, 151935]) == reply


# Classes, added tokens and BOS


@pytest.mark.parametrize(
    ("style", "model_type", "config"),
    [
        ("llama3", "llama", {}),
        ("llama3", "llama", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}),
        ("llama3", "llama", {"tokenizer_class": "MiniCPMTokenizer"}),
        ("llama3", "llama", {"tokenizer_class": None}),
        ("llama3", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama3", "llama", {"tokenizer_class": "Qwen3_5Tokenizer"}),
        ("llama3", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama3", "qwen3", {}),
        ("llama3", "qwen3", {"tokenizer_class": None}),
        ("llama3", "qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("llama3", "mistral", {"tokenizer_class": "GPT2Tokenizer"}),
        ("digits", "llama", {"add_bos_token": True}),
    ],
)
def test_byte_level_tokenizers_under_each_class(style, model_type, config, tmp_path):
    package = Package(small(tmp_path, style, model_type, **config))
    package.check_ids()
    assert package.notes == ()
    reloaded = AutoTokenizer.from_pretrained(package.folder)
    assert [reloaded.encode(x) for x in HARD_TEXTS] == [package.reference.encode(x) for x in HARD_TEXTS]


@pytest.mark.parametrize(
    ("style", "model_type", "config"),
    [
        ("mistral", "mistral", {}),
        ("phi3", "phi3", {"legacy": False}),
        ("phi3", "llama", {"legacy": False}),
        ("phi3", "llama", {"legacy": True}),
        ("phi3", "llama", {"add_prefix_space": False}),
    ],
)
def test_sentencepiece_style_tokenizers(style, model_type, config, tmp_path):
    package = Package(small(tmp_path, style, model_type, tokenizer_class="LlamaTokenizer", **config))
    package.check_ids(in_genai=TEXTS[:3])
    assert "og.Tokenizer only approximates" in package.notes[0]
    ids = package.reference.encode("it's 中文 😀 ok", add_special_tokens=False)
    assert streamed(package.text, ids) == " " * config.get("add_prefix_space", True) + "it's 中文 😀 ok"


def test_streaming_survives_bytes_that_are_no_character(tmp_path):
    package = Package(small(tmp_path, "mistral", "mistral"))
    ids = package.reference.convert_tokens_to_ids(["<0xE4>", "<0xB8>", "<0xAD>", "<0xE4>", "a"])
    assert streamed(package.text, ids) == "中\ufffda"


@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize("where", ["config", "added_tokens", "special_tokens_map", "named"])
def test_tokens_that_tokenizer_json_lacks(kind, where, tmp_path):
    small(tmp_path, tokenizer_class=kind)
    if where == "config":
        listed = {token.pop("id"): token for token in json.loads(trained("llama3"))["added_tokens"]}
        listed[size()] = {"content": "<think>", "special": False, "rstrip": True}
        edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
        write(tmp_path, special_tokens_map_json={"eos_token": "<|im_end|>"})  # which transformers now ignores
    elif where == "added_tokens":
        write(tmp_path, added_tokens_json={"<think>": size()})
    elif where == "special_tokens_map":
        write(tmp_path, special_tokens_map_json={"eos_token": {"content": "<think>"}})
    else:
        edit_json(tmp_path / "tokenizer_config.json", additional_special_tokens=["<think>"])
    package = Package(tmp_path)
    package.check_ids()
    assert package.text.encode("<think>")[1:] == [size()]
    assert prepare(tmp_path).special_ids["eos_token"] == package.reference.eos_token_id
    assert streamed(package.text, package.text.encode("<think>")) == "<think>"
    assert "'<think>' has the id" in refusal(tmp_path, rows=size())


@pytest.mark.parametrize("config", [{}, {"add_bos_token": True}, {"add_bos_token": True, "add_eos_token": True}])
def test_bos_and_eos_without_tokenizer_json(config, tmp_path):
    names = {"unk_token": "<|endoftext|>", "tokenizer_class": "GPT2Tokenizer"}
    package = Package(as_merges(small(tmp_path, **names, **config)))
    package.check_ids()
    assert len(package.text.encode("")) == len(config)


def test_saved_truncation_and_padding_are_dropped(tmp_path):
    clean = prepare(small(tmp_path)).files
    tokenizer = Tokenizer.from_str(trained("llama3"))
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert prepare(tmp_path).files == clean
    assert Text(tmp_path).encode(TEXTS[0]) == Tokenizer.from_str(trained("llama3")).encode(TEXTS[0]).ids


def test_the_tokenizers_own_code_is_not_run(tmp_path):
    small(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    prepared = prepare(write(tmp_path, own_py="raise SystemExit"))
    assert b"auto_map" not in prepared.files["tokenizer_config.json"]
    assert "own code was not run" in prepared.notes[0]


# Templates

LAST = "{% set m = messages[-1] %}{% set c = m.content %}"
TEMPLATES = {
    "whitespace": "{# a #}\n{% for m in messages %}\n  {% if m.content %}\n {{ m.role }}\n  {%+ endif %}\n"
    "{% endfor %}\n",
    "text": "{% raw %}{{ '\\n' }}{% endraw %} \\ ' \" {{ '\\u00e9\\x41\\t' }} %} }}",
    "substring": LAST + "{{ 'eat' in c }}{{ 'x' not in c }}{{ c in c }}{{ '' in c }}{{ 'role' in m }}{{ c in ['3'] }}",
    "no tools": "{% if tools is not none %}{{ tools | length }}{% endif %}{{ documents is none }}",
    "whole tools": "{% for t in tools or [] %}{{ t | tojson(indent=4) }}"
    "{{ t | tojson(ensure_ascii=False) }}{% endfor %}",
    "call result": "{% macro f(a, b='?') %}{{ a }}{% endmacro %}{{ (1 if not f('ab').endswith('b') else 2) }}",
    "precedence": LAST + "{{ c is string and c | trim | length > 0 }}{{ 1 < 2 < 3 }}{{ 1 - (2 - 3) }}{{ -1 ~ 'a' }}",
    "strings": LAST + "{{ c.replace('e', '-') }}{{ c | replace('a', '') }}{{ c.split('e', 1)[-1] }}{{ c is sequence }}",
    "undefined": "{% for m in messages %}{{ m.content | trim }}{{ m.tool_calls | length }}"
    "{{ m.x | string }}{% endfor %}",
    "arguments": "{% for m in messages if m.tool_calls %}"
    "{% for k, v in (m.tool_calls | first).function.arguments.items() %}"
    "{% if k != 'l' %}{{ k }}={{ v | string }}{% else %}{% break %}{% endif %}{% endfor %}{% else %}none{% endfor %}",
    "loop scope": "{% set r = '-' %}{% for m in messages %}"
    "{% if m.reasoning_content %}{% set r = m.reasoning_content %}"
    "{% endif %}{% if loop.first %}{% continue %}{% endif %}{{ r }}{% endfor %}{{ r }}",
    "blocks": "{% set x %} a {% endset %}{% filter trim %}{{ x }}{% endfilter %}{% generation %}b{% endgeneration %}"
    "{% set ns = namespace(n={'a': [1]}) %}{% set ns.m = (2, 3) %}{{ ns.n | tojson }}{{ ns.m[1] }}",
    "variables": "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unk_token is defined }}{{ strftime_now('%Y') }}",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(name, tmp_path):
    pad = {"__type": "AddedToken", "content": "<|endoftext|>"}
    package = Package(small(tmp_path, chat_template=TEMPLATES[name], pad_token=pad))
    package.check_chats()
    assert package.notes == ()
    rewritten = (package.folder / "chat_template.jinja").read_text()
    for messages, tools in CHATS:
        prompts = [
            package.reference.apply_chat_template(messages, tools, None, x, tokenize=False) for x in (None, rewritten)
        ]
        assert prompts[0] == prompts[1]


def test_what_genai_lacks_is_noted(tmp_path):
    package = Package(small(tmp_path, chat_template="{{ 'a' | upper }}{{ 'a'.find('a') }}"))
    assert ".find(), upper" in package.notes[0]
    assert package.text.render_chat([ASK]) == "A0"
    with pytest.raises(RuntimeError):
        package.genai.apply_chat_template(json.dumps([ASK]))


def test_genai_has_what_is_not_noted(tmp_path):
    genai = Package(small(tmp_path)).genai
    uses = [f"[]|{name}" for name in template_rewrite.FILTERS] + [f"1 is {name}" for name in template_rewrite.TESTS]
    uses += [
        f"{'messages[0]' if name in ('get', 'items') else repr('a')}.{name}()" for name in template_rewrite.METHODS
    ]
    failures = []
    for use in [*uses, "[]|upper", "1 is odd", "'a'.find()"]:
        try:
            genai.apply_chat_template(json.dumps([ASK]), template_str=f"{{{{ {use} }}}}")
        except RuntimeError as error:
            failures += [use] * any(x in str(error) for x in ("not callable", "Unknown method", "Unknown type"))
    assert failures == ["[]|upper", "1 is odd", "'a'.find()"]


def test_which_template_counts(tmp_path):
    named = [{"name": name, "template": f"\n{name}\n"} for name in ("rag", "tool_use", "default")]
    write(small(tmp_path, chat_template=named), chat_template_json={"chat_template": "old"})
    Package(tmp_path).check_chats()
    Package(write(tmp_path, chat_template_jinja="file")).check_chats()
    write(tmp_path / "additional_chat_templates", tool_use_jinja="tool file")
    Package(tmp_path).check_chats()
    assert [Text(tmp_path).render_chat([ASK], tools) for tools in (None, TOOLS)] == ["file", "tool file"]


def test_chat_template_json_is_the_last_resort(tmp_path):
    text = Package(small(tmp_path)).text
    assert not text.has_template
    with pytest.raises(Refused, match="no chat template"):
        text.render_chat([ASK])
    assert Package(write(tmp_path, chat_template_json={"chat_template": "old"})).text.render_chat([ASK]) == "old"


def test_text_reads_a_folder_that_transformers_saved(tmp_path):
    """That is how GenAI's own builder writes a package's tokenizer."""
    template = "{{ bos_token }}{{ messages | tojson }}{{ dict(a=1) }}{{ dict.fromkeys('b') }}"
    reference = AutoTokenizer.from_pretrained(small(tmp_path, model_type="qwen2", chat_template=template))
    reference.save_pretrained(tmp_path / "package")
    chat = [ASK, said("assistant", None, reasoning="Hm <é>.", tool_calls=None)]
    assert Text(tmp_path / "package").encode_chat(chat) == reference.apply_chat_template(chat, return_dict=False)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages[0].tags.append(1) }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "clear"),
        ("{{ namespace(__html__=messages[0].items).__html__() }}", "__html__"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_refusal(template, cause, tmp_path):
    with pytest.raises(Refused, match=cause):
        Package(small(tmp_path, chat_template=template)).text.render_chat([{**ASK, "tags": []}])


def test_text_refuses_an_empty_chat_and_broken_unicode(tmp_path):
    text = Text(small(tmp_path, chat_template="{{ messages[0].content }}"))
    with pytest.raises(Refused, match="empty"):
        text.encode_chat([])
    with pytest.raises(Refused, match="not valid Unicode"):
        text.encode_chat([said("user", "\ud83d")])


def test_export_does_not_run_a_template(tmp_path):
    assert (
        b"'a' * (10 ** 15)" in prepare(small(tmp_path, chat_template="{{ 'a' * 10**15 }}")).files["chat_template.jinja"]
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a\n{% if %}", "chat_template.jinja, line 2"),
        ("{% include 'other' %}", "no Include tag"),
        ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "nests too deeply"),
        ("{{ a" + " | string" * 30 + " }}", "rewritten for GenAI, is over the limit"),
        ("a" * 200_000, "limit of 131,072 characters"),
        ("a" * 2_000_000, "limit of 1 MiB"),
    ],
    ids=range(6),
)
def test_bad_templates_are_refused(template, cause, tmp_path):
    assert cause in refusal(write(small(tmp_path), chat_template_jinja=template))


# Files as people save them


def with_every_file(folder, merges):
    small(folder, tokenizer_class="Qwen2Tokenizer")
    write(folder, special_tokens_map_json={"pad_token": "<|endoftext|>"}, chat_template_jinja=TEMPLATES["whitespace"])
    tokens = {token["content"]: token["id"] for token in json.loads(trained("llama3"))["added_tokens"]}
    write(folder, added_tokens_json=tokens)
    return as_merges(folder) if merges else folder


@pytest.mark.parametrize("merges", [False, True])
def test_a_bom_and_crlf_change_nothing(merges, tmp_path):
    clean = prepare(with_every_file(tmp_path, merges)).files
    for path in tmp_path.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert prepare(tmp_path).files == clean


def test_crlf_in_the_configs_template_changes_nothing(tmp_path):
    forms = (TEMPLATES["whitespace"].replace("\n", ending) for ending in ("\n", "\r\n"))
    clean, windows = (prepare(small(tmp_path, chat_template=form)).files for form in forms)
    assert windows == clean


@pytest.mark.parametrize("merges", [False, True])
def test_each_broken_file_is_named(merges, tmp_path):
    for path in sorted(with_every_file(tmp_path, merges).iterdir()):
        content = path.read_bytes()
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
        assert f"{path} is a Git LFS pointer" in refusal(tmp_path)
        path.write_bytes(b'{\n"a": 1,\n}' if path.suffix == ".json" else b"caf\xe9")
        assert f"{path}{', line 3' if path.suffix == '.json' else ' is not UTF-8'}" in refusal(tmp_path)
        path.write_bytes(content)


def test_the_bytes_do_not_depend_on_the_process(tmp_path):
    write(with_every_file(tmp_path, merges=True), chat_template_jinja="".join(TEMPLATES.values()))
    script = """
import sys
from mobius.exporter.source import Source
from mobius.exporter.tokenizer import prepare_tokenizer
print(prepare_tokenizer(source := Source.locate(sys.argv[1]), 1000, source.config()))
"""
    command = [sys.executable, "-c", script, tmp_path]
    first, second = (subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second


# Refusals


def test_a_token_with_no_row_is_refused_before_anything_is_written(case, tmp_path):
    checkpoint = shutil.copytree(case("llama-16"), tmp_path / "in")
    edit_json(checkpoint / "tokenizer_config.json", extra_special_tokens=[f"<extra {i}>" for i in range(62)])
    with pytest.raises(Refused, match="'<extra 61>' has the id 320, but the embedding has only 320 rows"):
        mobius.export(checkpoint, tmp_path / "out", ep="cpu")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_folders_with_no_usable_tokenizer(tmp_path):
    assert "no tokenizer_class that says how to split" in refusal(as_merges(small(tmp_path)))
    (tmp_path / "merges.txt").unlink()
    assert "has no tokenizer" in refusal(tmp_path)
    assert "only as tokenizer.model" in refusal(write(tmp_path, tokenizer_model=""))
    assert "WordLevel" in refusal(write(tmp_path, tokenizer_json=Tokenizer(models.WordLevel({"a": 0}, "a")).to_str()))
    os.truncate(tmp_path / "tokenizer.json", MAX_BYTES + 1)
    assert "limit of 96 MiB" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("tokenizer.json", {"model": {"vocab": {"a": 0}, "merges": ["a b"]}}, "merge number 1"),
        ("tokenizer.json", {"model": None}, "not as transformers writes them"),
        ("tokenizer.json", {"added_tokens": [1]}, "not as transformers writes them"),
        ("tokenizer.json", {"decoder": {"type": "Other"}}, "does not load"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"0": {"content": "<new>"}}}, "'<new>' the id 0"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"900": {"content": "<new>"}}}, "'<new>' the id 900"),
        ("tokenizer_config.json", {"chat_template": [1]}, "neither text nor a list"),
    ],
)
def test_contradictory_and_malformed_files(name, changes, cause, tmp_path):
    edit_json(small(tmp_path) / name, **changes)
    assert cause in refusal(tmp_path)
