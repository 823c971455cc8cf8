"""What each format costs SmolLM2-135M-Instruct: KL from f32 transformers, and perplexity, beside GenAI's builder.

    python benchmarks/quality.py cpu|cuda WORK_FOLDER [CHECKPOINT]

The text is from Python's reference manual, which comes with the interpreter. Nothing was tuned on these parts.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as og
import torch
from commands import builder, timed
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import mobius
from mobius.exporter.cli.common import table
from mobius.exporter.runtime.session import Session, shuffled_pages

TOPICS = ["types", "calls", "comparisons", "assignment", "import", "exceptions", "naming", "formatstrings"]
LENGTH = 384


def passages(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    return [tokenizer.encode(" ".join(topics[name].split()))[:LENGTH] for name in TOPICS]


@torch.no_grad()
def reference_logits(checkpoint, texts):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return [model(torch.tensor([tokens])).logits[0] for tokens in texts]


def our_logits(package, texts):
    """Tokens go in by chunks, so that later ones read the cache."""
    session = Session(package)
    for tokens in texts:
        session.allocate(shuffled_pages([len(tokens)], session.block_size))
        yield np.concatenate([session.step({0: tokens[i : i + 64]})[0] for i in range(0, len(tokens), 64)])


def builder_logits(package, texts):
    model = og.Model(str(package))
    for tokens in texts:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=LENGTH + 1)
        generator = og.Generator(model, parameters)
        generator.append_tokens(np.array(tokens, np.int32))
        yield generator.get_output("logits")[0].astype(np.float32)


def measure(logits, texts, exact):
    """Mean KL, and perplexity over the reference's."""
    kl, loss = [], []
    for found, tokens, expected in zip(logits, texts, exact, strict=True):
        p, q = expected.log_softmax(-1), torch.from_numpy(found).log_softmax(-1)
        kl.append((p.exp() * (p - q)).sum(-1))
        loss.append((p - q)[range(len(tokens) - 1), tokens[1:]])
    return float(torch.cat(kl).mean()), float(torch.cat(loss).mean().exp())


def main(ep, folder, checkpoint=None):
    checkpoint = checkpoint or snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    texts, folder = passages(checkpoint), Path(folder)
    exact, rows = reference_logits(checkpoint, texts), [["Package", "MB", "KL", "Perplexity"]]

    def report(name, logits=our_logits):
        kl, ratio = measure(logits(folder / name, texts), texts, exact)
        size = sum(path.stat().st_size for path in (folder / name).glob("model.onnx*"))
        rows.append([name, f"{size / 1e6:.1f}", f"{kl:.4f}", f"{ratio - 1:+.1%}"])

    folder.mkdir(parents=True, exist_ok=True)
    timed(builder(checkpoint, ep, "int4"), folder / "builder-int4")
    report("builder-int4", builder_logits)
    narrow = ["int8", "fp8"] if ep == "cuda" else ["int8"]
    for option, value in [*(("quantize", x) for x in ("none", "int4", *narrow)), *(("kv_cache", x) for x in narrow)]:
        mobius.export(checkpoint, folder / f"{option}-{value}", features="paged-attention", ep=ep, **{option: value})
        report(f"{option}-{value}")
    print(f"{sum(map(len, texts))} tokens\n{table(rows)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
