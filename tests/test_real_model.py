"""SmolLM2-135M-Instruct generates transformers' greedy text, as itself and relabelled as Qwen2."""

import shutil
import subprocess
import sys

import pytest
import torch
from checkpoints import edit_json, edit_tensors
from traces import load_reference, regrets
from transformers import AutoTokenizer

import mobius
from mobius.exporter.runtime.engine import Engine, Sampling

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
    "Summarize this list. " + " ".join(f"Item {i} is {('red', 'green', 'blue')[i % 3]}." for i in range(30)),
]


@pytest.fixture(scope="module")
def prompts(smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]


@pytest.fixture(scope="module")
def reference(smollm2):
    return load_reference(smollm2)


@pytest.fixture(scope="module")
def greedy(reference, prompts):
    replies = (reference.generate(torch.tensor([p]), max_new_tokens=32, do_sample=False)[0, len(p) :] for p in prompts)
    return [[token for token in reply.tolist() if token != reference.config.eos_token_id] for reply in replies]


@pytest.fixture(scope="module", params=["llama", "qwen2"])
def checkpoint(request, smollm2, tmp_path_factory):
    if request.param == "llama":
        return smollm2
    folder = shutil.copytree(smollm2, tmp_path_factory.mktemp("relabelled") / "qwen2")
    edit_json(folder / "config.json", model_type="qwen2", architectures=["Qwen2ForCausalLM"])

    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
            tensors[name.replace("weight", "bias")] = torch.zeros_like(tensors[name][:, 0])

    edit_tensors(folder, add_biases)
    return folder


def test_cpu_engine_gives_the_greedy_text(checkpoint, prompts, greedy, tmp_path):
    assert len(prompts[-1]) < 256 < len(prompts[-1]) + len(greedy[-1])
    mobius.export(checkpoint, tmp_path, features=["paged-attention"], ep="cpu")
    assert Engine(tmp_path).generate(prompts, Sampling(32)) == greedy


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "near_tie"), [("f16", 0.03), ("bf16", 0.25)])  # two steps of a logit from 16 to 32
def test_cuda_engine_gives_the_greedy_text(checkpoint, prompts, reference, dtype, near_tie, tmp_path):
    mobius.export(checkpoint, tmp_path, features=["paged-attention"], dtype=dtype)
    replies = Engine(tmp_path, {"engine": {"dynamic_batching": {"num_blocks": 64}}}).generate(prompts, Sampling(64))
    found = torch.cat([regrets(reference, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)])
    print(f"{int((found == 0).sum())} of {len(found)} tokens are the fp32 argmax; worst gap {found.max():.3f}")
    assert len(found) > 128
    assert found.max() <= near_tie


def test_a_long_prompt_on_cpu_stays_under_3_gb(smollm2, tmp_path):
    mobius.export(smollm2, tmp_path, features=["paged-attention"], ep="cpu")
    script = """
import pathlib, sys
from mobius.exporter.runtime.engine import Engine, Sampling
[reply] = Engine(pathlib.Path(sys.argv[1])).generate([list(range(100, 4100))], Sampling(4, 4))
print(len(reply), pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    tokens, peak_kb = map(int, subprocess.check_output([sys.executable, "-c", script, tmp_path]).split())
    assert tokens == 4
    assert peak_kb * 1024 < 3e9
