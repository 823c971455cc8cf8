"""A package's graph, run without the Engine so that every token's logits and the cache can be read."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mobius.components.dtypes import Array, DType, bits
from mobius.exporter import genai_config
from mobius.exporter.runtime.settings import block_size, paged_settings, read_config, uses_cuda

_DTYPES = {"tensor(float)": DType.F32, "tensor(float16)": DType.F16, "tensor(bfloat16)": DType.BF16}
_DTYPES |= {"tensor(int8)": DType.I8, "tensor(float8e4m3fn)": DType.F8}


def has_gpu() -> bool:
    """Whether this ONNX Runtime can allocate on an NVIDIA GPU."""
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        return False
    ort.preload_dlls()
    try:
        ort.OrtValue.ortvalue_from_shape_and_type([1], np.float32, "cuda")
    except RuntimeError:
        return False
    return True


def bytes_per_token(model: ir.Model) -> int:
    """Of the pools of a paged graph."""
    pools: list[Any] = [x for x in model.graph.inputs if str(x.name).startswith("past_key_values")]
    return sum(math.prod(pool.shape[2:]) * pool.dtype.bitwidth // 8 for pool in pools)


def shuffled_pages(lengths: Sequence[int], block: int) -> Array:
    """A row of pages for each sequence, out of order and with two left out."""
    rows, columns = len(lengths), -(-max(lengths) // block)
    return np.random.default_rng(0).permutation(rows * columns + 2)[2:].reshape(rows, columns)


class Session:
    """Feeds the graph as GenAI does, with each cache input and its output bound to one buffer."""

    def __init__(self, package: Path, threads: int = 0, graph: str = genai_config.MODEL) -> None:
        self.config = read_config(package)
        self.paged, self.block_size = bool(paged_settings(self.config)), block_size(self.config)
        self.device = "cuda" if uses_cuda(self.config) else "cpu"
        options, provider = ort.SessionOptions(), f"{self.device.upper()}ExecutionProvider"
        options.intra_op_num_threads = threads
        for key, value in self.config["model"]["decoder"]["session_options"].items():
            if "." in key:  # some of these choose kernels
                options.add_session_config_entry(key, value)
        self._session = ort.InferenceSession(package / graph, options, [provider], enable_fallback=False)
        if self._session.get_providers()[0] != provider:
            raise RuntimeError(f"{provider} did not start")
        self._inputs = {x.name: x for x in self._session.get_inputs()}
        self._pasts = [x for name, x in self._inputs.items() if name.startswith("past_key_values")]
        self._logits = next(x for x in self._session.get_outputs() if x.name == "logits")

    def allocate(self, pages: Array) -> None:
        """Start an empty sequence on each row of `pages`.

        The buffers hold rubbish, as the runtime's do: NaN, except on CUDA, whose kernels may multiply it by zero.
        """
        self._pages, self._cached = pages, [0] * len(pages)
        sizes = {"num_blocks": int(pages.max()) + 1, "block_size": self.block_size}
        sizes |= {"batch_size": 1, "past_sequence_length": pages.shape[1] * self.block_size}

        def rubbish(past: Any) -> Any:
            shape, dtype = [sizes.get(size, size) for size in past.shape], _DTYPES[past.type].numpy
            filling = 100 if dtype.itemsize == 1 else np.nan if self.device == "cpu" else 1000
            buffer = self._empty(shape, dtype)
            buffer.update_inplace(_on_host(np.full(shape, filling, dtype)))
            return buffer

        owners = 1 if self.paged else len(pages)
        self._buffers = [{past.name: rubbish(past) for past in self._pasts} for _ in range(owners)]
        recurrent = [x for name, x in self._inputs.items() if name.startswith("past.")]
        self.states = {x.name: np.zeros([len(pages), *x.shape[1:]], _DTYPES[x.type].numpy) for x in recurrent}

    def step(self, chunks: Mapping[int, Sequence[int]], hidden: Array | None = None) -> dict[int, Array]:
        """Append tokens to some of the sequences. Returns the f32 logits of each, `[tokens, vocabulary]`.

        A prediction head also takes a `hidden` state for each token.
        """
        counts, cached = np.array([len(x) for x in chunks.values()]), np.array([self._cached[i] for i in chunks])
        ends, logits = cached + counts, []
        if self.paged:
            mapped = np.arange(self._pages.shape[1]) * self.block_size < ends[:, None]
            layout = {
                "cumulative_sequence_lengths": np.cumsum([0, *counts]),
                "past_sequence_lengths": cached,
                "block_table": np.where(mapped, self._pages[list(chunks)], -1),
                "attention_metadata": np.array([counts.max(), ends.max(), ends.max()]),
                "logits_indices": np.arange(counts.sum()),
                "capture_count": 0 * counts,
                "capture_active": np.array([0]),
            }
            inputs = {name: x.astype(np.int32) for name, x in layout.items() if name in self._inputs}
            if hidden is not None:
                inputs["hidden_states"] = hidden.astype(_DTYPES[self._logits.type].numpy)
            rows = self._run(np.concatenate(list(chunks.values())), inputs, self._buffers[0], list(chunks))
            logits = np.split(rows, counts.cumsum()[:-1])
        for (i, tokens), end in zip(chunks.items(), ends, strict=True):
            if not self.paged:
                mask = {"attention_mask": np.ones((1, end), np.int64)}
                logits.append(self._run(np.array([tokens]), mask, self._buffers[i], [i])[0])
            self._cached[i] = int(end)
        return dict(zip(chunks, logits, strict=True))

    def cache(self, sequence: int) -> list[Array]:
        """What key 0, value 0, key 1 and so on hold for a sequence, as f32 `[tokens, heads, size]`."""
        held = map(_read, self._buffers[0 if self.paged else sequence].values())
        whole = (np.concatenate(x[self._pages[sequence]]) if self.paged else x[0].swapaxes(0, 1) for x in held)
        return [x[: self._cached[sequence]] for x in whole]

    def _run(self, tokens: Array, inputs: Mapping[str, Array], buffers: Mapping[str, Any], rows: list[int]) -> Array:
        binding = self._session.io_binding()
        pasts = {name: x[rows] for name, x in self.states.items()}
        held = {name: _on_host(x) for name, x in {"input_ids": tokens.astype(np.int64), **inputs, **pasts}.items()}
        for name, value in held.items():
            binding.bind_ortvalue_input(name, value)  # goes to the device of its reader: attention_metadata stays here
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
        presents = {name: self._empty(list(x.shape), x.dtype) for name, x in pasts.items()}
        for name, buffer in presents.items():
            binding.bind_ortvalue_output(name.replace("past", "present"), buffer)
        logits = self._empty([*tokens.shape, self._logits.shape[-1]], _DTYPES[self._logits.type].numpy)
        binding.bind_ortvalue_output("logits", logits)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        for name, buffer in presents.items():
            self.states[name][rows] = _read(buffer)
        return _read(logits)

    def _empty(self, shape: list[int], dtype: np.dtype[Any]) -> Any:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, int(ir.DataType.from_numpy(dtype)), self.device)


def _on_host(values: Array) -> Any:
    """An OrtValue over the same memory. ONNX Runtime takes bf16 only as bits with a type beside them."""
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits(values), int(ir.DataType.from_numpy(values.dtype)))


def _read(value: Any) -> Array:
    values = np.empty(value.shape(), _DTYPES[value.data_type()].numpy)
    _on_host(values).update_inplace(value)
    return values.astype(np.float32, copy=False)
