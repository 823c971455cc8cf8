"""Full logits and cache contents for the same sequences, from transformers and from an exported graph."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from mobius.exporter.runtime.session import Session, shuffled_pages

# Each step gives some sequences some tokens: a prefill, a ragged batch, a prefill that crosses the page boundary at 256
# among decodes, then decodes that take sequence 0 across it.
STEPS = [{0: 250}, {0: 1, 1: 30, 2: 200}, {2: 90, 0: 1, 1: 1}, *[{0: 1, 1: 1, 2: 1}] * 8, {0: 1}, {1: 4, 2: 4}]
LENGTHS = [sum(step.get(i, 0) for step in STEPS) for i in range(3)]
SEQUENCES = [torch.randint(0, 256, (n,), generator=torch.Generator().manual_seed(n)) for n in LENGTHS]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def errors(trace, reference):
    """The relative L2 error of each part that both have. A NaN counts as infinite."""
    return {
        part: float(((trace[part] - reference[part]).norm() / reference[part].norm()).nan_to_num(float("inf")))
        for part in reference
        if part in trace
    }


def _trace(logits, buffers, states):
    """`buffers` has, for each sequence, `[tokens, heads, size]` of key 0, value 0, key 1 and so on.

    `states` has each recurrent layer's convolution and memory, for one sequence after another.
    """
    keys, values = (_flat(x for held in buffers for x in held[start::2]) for start in (0, 1))
    recurrent = {"convolutions": _flat(states[0::2]), "memories": _flat(states[1::2])} if states else {}
    return {"logits": torch.cat(logits).float().cpu(), "keys": keys, "values": values, **recurrent}


def load_reference(checkpoint, dtype="f32", device="cpu", **config):
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=DTYPES[dtype], **config).to(device).eval()


@torch.no_grad()
def reference_trace(model, sequences=SEQUENCES, cache_type=DynamicCache):
    logits, buffers, latents, states = [], [], [], []
    for tokens in sequences:
        # With no config, a cache keeps what a sliding window has passed.
        cache = cache_type(config=model.config) if hasattr(model.config, "linear_key_head_dim") else cache_type()
        logits.append(model(tokens[None].to(model.device), past_key_values=cache).logits[0])
        full = [layer for layer in cache.layers if hasattr(layer, "keys")]
        buffers.append([x[0].transpose(0, 1) for layer in full for x in (layer.keys, layer.values)])
        for layer in (layer for layer in cache.layers if layer not in full):
            states += [_only(layer.conv_states)[..., 1:], _only(layer.recurrent_states).transpose(-1, -2)]
        if hasattr(model.config, "kv_lora_rank"):
            rows, buffers[-1] = _latent_buffers(model, buffers[-1])
            latents += rows
    return _trace(logits, buffers, states) | ({"latent": _flat(latents)} if latents else {})


def _only(states):
    return states[0] if isinstance(states, dict) else states  # by the version of transformers


@torch.no_grad()
def firmly_routed(model, noise):
    """SEQUENCES, with each token redrawn until that much relative `noise` on a router's input changes no expert."""
    blocks = [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    inputs, choices, generator = {}, [], torch.Generator().manual_seed(0)
    hooks = [block.register_forward_pre_hook(lambda block, x: inputs.update({block: x[0]})) for block in blocks]
    hooks += [block.experts.register_forward_pre_hook(lambda _, x: choices.append(x[1].sort()[0])) for block in blocks]

    def shaky(tokens):
        model(tokens[None].to(model.device))
        found = torch.zeros(len(tokens), dtype=torch.bool)
        for block, x in dict(inputs).items():
            shifts = noise * torch.randn(6, *x.shape[1:], generator=generator).to(x.device)
            block(x * (1 + torch.cat([shifts, -shifts])))
            chosen = choices[-1].view(12, len(tokens), -1)
            found |= (chosen != chosen[0]).any(2).any(0).cpu()
        return found

    sequences = [tokens.clone() for tokens in SEQUENCES]
    for tokens in sequences:
        settled = 0  # what lies before a change keeps its routing
        while blocks and len(redraw := shaky(tokens)[settled:].nonzero()[:, 0] + settled):
            tokens[redraw], settled = torch.randint(0, 256, redraw.shape, generator=generator), redraw[0]
    for hook in hooks:
        hook.remove()
    return sequences


def _latent_buffers(model, held):
    """transformers caches each layer's latent rows and rotary keys. Lay them out as the two kinds of export do."""
    config, rows, expanded = model.config, [], []
    for layer, latent, rotary in zip(model.model.layers, held[0::2], held[1::2], strict=True):
        if getattr(config, "rope_interleave", False):  # the reference moves each pair apart, and we do not
            rotary = torch.stack(rotary.chunk(2, -1), -1).flatten(-2)
        rows.append(torch.cat([latent, rotary], -1))
        kv = layer.self_attn.kv_b_proj(latent).view(len(latent), config.num_attention_heads, -1)
        plain, value = kv.split([config.qk_nope_head_dim, config.v_head_dim], -1)
        key = torch.cat([rotary.expand(-1, kv.shape[1], -1), plain], -1)
        expanded += [key, value[..., torch.arange(key.shape[-1]).clamp(max=config.v_head_dim - 1)]]
    return rows, expanded


def _flat(tensors):
    return torch.cat([x.flatten() for x in tensors]).float().cpu()


@torch.no_grad()
def regrets(model, prompt, reply):
    """For each token of a reply, how far its logit is below the best one. Greedy decoding gives zeros."""
    logits = model(torch.tensor([[*prompt, *reply]], device=model.device)).logits[0, len(prompt) - 1 : -1].float().cpu()
    return logits.max(-1).values - logits[range(len(reply)), reply]


def graph_trace(package, sequences=SEQUENCES):
    logits, buffers = _run_steps(session := Session(package, threads=1), sequences)
    record = json.loads((package / "mobius.json").read_text())
    source = json.loads(Path(record["source"]["model"], "config.json").read_text())
    if "kv_lora_rank" in source and record["options"]["features"] == ["paged-attention"]:
        latent = _flat(x for held in buffers for x in held[: source["num_hidden_layers"]])  # less a spare pool
        return {"logits": torch.cat(logits).float().cpu(), "latent": latent}
    states = [torch.from_numpy(x[i].astype("f4")) for i in range(len(logits)) for x in session.states.values()]
    return _trace(logits, buffers, states)


def _run_steps(session, sequences):
    """The pages are shuffled, and start out full of rubbish."""
    session.allocate(shuffled_pages(LENGTHS, session.block_size))
    logits = [[] for _ in sequences]
    for step in STEPS:
        chunks = {i: sequences[i][len(logits[i]) :][:n].tolist() for i, n in step.items()}
        for i, rows in session.step(chunks).items():
            logits[i] += torch.from_numpy(rows)
    return list(map(torch.stack, logits)), [list(map(torch.from_numpy, session.cache(i))) for i in range(len(logits))]
