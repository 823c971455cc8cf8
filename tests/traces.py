"""Full logits and cache contents for the same sequences, from transformers and from an exported graph."""

import json

import onnx
import onnxruntime as ort
import torch
from transformers import AutoModelForCausalLM, DynamicCache

# Each step gives some sequences some tokens: a prefill, a ragged batch, a prefill that crosses the page boundary at 256
# among decodes, then decodes that take sequence 0 across it.
STEPS = [{0: 250}, {0: 1, 1: 30, 2: 200}, {2: 90, 0: 1, 1: 1}, *[{0: 1, 1: 1, 2: 1}] * 8, {0: 1}, {1: 4, 2: 4}]
LENGTHS = [sum(step.get(i, 0) for step in STEPS) for i in range(3)]
SEQUENCES = [torch.randint(0, 256, (n,), generator=torch.Generator().manual_seed(n)) for n in LENGTHS]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ONNX_TYPES = {
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.int32: onnx.TensorProto.INT32,
    torch.int64: onnx.TensorProto.INT64,
}


def errors(trace, reference):
    """The relative L2 error of each part that both have. A NaN counts as infinite."""
    return {
        part: float(((trace[part] - reference[part]).norm() / reference[part].norm()).nan_to_num(float("inf")))
        for part in reference
        if part in trace
    }


def _trace(logits, buffers):
    """`buffers` has, for each sequence, `[tokens, heads, size]` of key 0, value 0, key 1 and so on."""
    keys, values = (torch.cat([x.flatten() for held in buffers for x in held[start::2]]) for start in (0, 1))
    trace = {"logits": torch.cat(logits), "keys": keys, "values": values}
    return {part: values.float().cpu() for part, values in trace.items()}


def load_reference(checkpoint, dtype="f32", device="cpu", **config):
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=DTYPES[dtype], **config).to(device).eval()


@torch.no_grad()
def reference_trace(model):
    logits, buffers = [], []
    for tokens in SEQUENCES:
        cache = DynamicCache()  # with no config, it keeps what a sliding window has passed
        logits.append(model(tokens[None].to(model.device), past_key_values=cache).logits[0])
        buffers.append([x[0].transpose(0, 1) for layer in cache.layers for x in (layer.keys, layer.values)])
    return _trace(logits, buffers)


@torch.no_grad()
def regrets(model, prompt, reply):
    """For each token of a reply, how far its logit is below the best one. Greedy decoding gives zeros."""
    logits = model(torch.tensor([[*prompt, *reply]], device=model.device)).logits[0, len(prompt) - 1 : -1].float().cpu()
    return logits.max(-1).values - logits[range(len(reply)), reply]


class Session:
    """Runs a package's graph as GenAI does, with each cache input and its output bound to one buffer."""

    def __init__(self, package):
        self.config = json.loads((package / "genai_config.json").read_text())
        self.device = "cuda" if self.config["model"]["decoder"]["session_options"]["provider_options"] else "cpu"
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        provider = f"{self.device.upper()}ExecutionProvider"
        self.session = ort.InferenceSession(package / "model.onnx", options, providers=[provider])
        assert self.session.get_providers()[0] == provider
        self.buffers = [x for x in self.session.get_inputs() if x.name.startswith("past_key_values")]
        names = {"tensor(float)": "f32", "tensor(float16)": "f16", "tensor(bfloat16)": "bf16"}
        self.dtype = DTYPES[names[self.buffers[0].type]]

    def allocate(self, **sizes):
        """Buffers that hold rubbish, as the runtime's do. The CUDA kernels may multiply stale values by zero."""
        rubbish = float("nan") if self.device == "cpu" else 1000.0
        shapes = {x.name: [sizes.get(size, size) for size in x.shape] for x in self.buffers}
        return {
            name: torch.full(shape, rubbish, dtype=self.dtype, device=self.device) for name, shape in shapes.items()
        }

    def run(self, inputs, buffers, rows):
        logits = torch.empty(*rows, self.config["model"]["vocab_size"], dtype=self.dtype, device=self.device)
        inputs = {name: x if name == "attention_metadata" else x.to(self.device) for name, x in inputs.items()}
        outputs = {"logits": logits, **{name.replace("past_key_values", "present"): x for name, x in buffers.items()}}
        binding = self.session.io_binding()
        for bind, tensors in ((binding.bind_input, inputs | buffers), (binding.bind_output, outputs)):
            for name, x in tensors.items():
                bind(name, x.device.type, 0, ONNX_TYPES[x.dtype], list(x.shape), x.data_ptr())
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.session.run_with_iobinding(binding)
        return logits


def graph_trace(package):
    session = Session(package)
    return _trace(*(_paged(session) if "engine" in session.config else _dynamic(session)))


def _paged(session):
    block = session.config["engine"]["dynamic_batching"]["block_size"]
    columns = -(-max(LENGTHS) // block)
    pages = torch.randperm(3 * columns + 2, generator=torch.Generator().manual_seed(1))[: 3 * columns].view(3, columns)
    pools = session.allocate(num_blocks=3 * columns + 2, block_size=block)
    done, logits = [0, 0, 0], [[], [], []]
    for step in STEPS:
        counts, ends = list(step.values()), [done[i] + n for i, n in step.items()]
        mapped = torch.arange(columns) * block < torch.tensor(ends)[:, None]
        inputs = {
            "input_ids": torch.cat([SEQUENCES[i][done[i] : done[i] + n] for i, n in step.items()]),
            "cumulative_sequence_lengths": torch.tensor([0, *counts]).cumsum(0).int(),
            "past_sequence_lengths": torch.tensor([done[i] for i in step]).int(),
            "block_table": torch.where(mapped, pages[list(step)], -1).int(),
            "attention_metadata": torch.tensor([max(counts), max(ends), max(ends)]).int(),
            "logits_indices": torch.arange(sum(counts)).int(),
        }
        for i, rows in zip(step, session.run(inputs, pools, [sum(counts)]).split(counts), strict=True):
            logits[i].append(rows)
            done[i] += len(rows)
    held = [[pool[pages[i]].flatten(0, 1)[:n] for pool in pools.values()] for i, n in enumerate(LENGTHS)]
    return [torch.cat(rows) for rows in logits], held


def _dynamic(session):
    logits, held = [], []
    for i, tokens in enumerate(SEQUENCES):
        buffers, done = session.allocate(batch_size=1, past_sequence_length=320), 0
        for n in (step[i] for step in STEPS if i in step):
            inputs = {"input_ids": tokens[None, done : done + n], "attention_mask": torch.ones(1, done + n).long()}
            logits.append(session.run(inputs, buffers, [1, n])[0])
            done += n
        held.append([buffer[0, :, :done].transpose(0, 1) for buffer in buffers.values()])
    return logits, held
