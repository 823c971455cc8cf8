"""The options of an export as the user gave them, and the combinations that the runtimes take."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from mobius.components.attention import Attention
from mobius.components.dtypes import DType
from mobius.components.errors import Problem
from mobius.components.linear import STORED
from mobius.components.window import reach
from mobius.tasks.config import DecoderConfig
from mobius.tasks.raw import MAX_POSITIONS
from mobius.tasks.task import FEATURES, PAGED_ATTENTION, Target

RUNTIMES = ("ort-genai", "onnx-genai")
EP_DTYPES = {"cuda": (DType.BF16, DType.F16), "cpu": (DType.F32, DType.F16)}
DTYPE_NAMES = {
    **dict.fromkeys(("bf16", "bfloat16"), DType.BF16),
    **dict.fromkeys(("f16", "fp16", "float16"), DType.F16),
    **dict.fromkeys(("f32", "fp32", "float32"), DType.F32),
}
WEIGHT_FORMATS = ("none", "int4", "int8", "fp8")
CACHE_TYPES = {"int8": DType.I8, "fp8": DType.F8}
BLOCK_SIZE = 256  # the smallest that reaches FlashAttention at every head size
BLOCK_SIZES = [1 << n for n in range(4, 13)]
MAX_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Options:
    features: tuple[str, ...] = ()
    ep: str = "cuda"
    dtype: str = "auto"
    runtime: str = "ort-genai"
    context_length: int | None = None
    block_size: int | None = None
    max_batch_size: int | None = None
    yarn: float | None = None
    gpu_memory: int | str | None = None
    quantize: str | None = None
    kv_cache: str | None = None
    mtp: bool = True

    def target(self, default_length: int, stored: DType | None = None, prequantized: bool = False) -> Target:
        """Fill in the defaults. `stored` is the checkpoint's own type, once that is known."""
        cuda = self.ep != "cpu"
        auto = (DType.F16 if stored is DType.F16 else DType.BF16) if cuda else DType.F32
        batch = 64 if self.gpu_memory else 128  # within a budget, each slot is paid for with cache
        return Target(
            features=self.features,
            ep=self.ep,
            dtype=DTYPE_NAMES.get(self.dtype, auto),
            runtime=self.runtime,
            context_length=self.context_length or default_length,
            block_size=self.block_size or BLOCK_SIZE,
            max_batch_size=self.max_batch_size or (batch if cuda else 16),
            yarn=self.yarn,
            gpu_memory=_bytes(self.gpu_memory),
            quantize=None if self.quantize == "none" else self.quantize or (STORED if prequantized else None),
            kv_cache=CACHE_TYPES.get(str(self.kv_cache)),
            mtp=self.mtp,
        )

    @property
    def paged(self) -> bool:
        return PAGED_ATTENTION in self.features

    def problems(self, prequantized: bool) -> Iterator[Problem]:
        yield from self._target_problems()
        yield from self._size_problems()
        yield from self._quantization_problems(prequantized)
        of_pages = {"--block-size": self.block_size, "--max-batch-size": self.max_batch_size}
        for name, value in (of_pages | {"--gpu-memory": self.gpu_memory, "--kv-cache": self.kv_cache}).items():
            if value is not None and not self.paged:
                yield Problem(f"{name} applies only to a paged cache.", f"Add --features {PAGED_ATTENTION}.")

    def _target_problems(self) -> Iterator[Problem]:
        for feature in self.features:
            if feature not in FEATURES:
                yield Problem(f"There is no feature {feature!r}.", f"Choose from: {', '.join(FEATURES)}.")
        if self.runtime not in RUNTIMES:
            yield Problem(f"There is no runtime {self.runtime!r}.", f"Pass --runtime {' or '.join(RUNTIMES)}.")
        elif self.paged and self.runtime != "ort-genai":
            fix = f"Pass --runtime ort-genai, or leave out --features {PAGED_ATTENTION}."
            yield Problem(f"The {self.runtime} runtime cannot serve PagedAttention.", fix)
        if self.ep not in EP_DTYPES:
            yield Problem(f"The execution provider {self.ep!r} is not supported.", "Pass --ep cuda or --ep cpu.")
        if self.dtype not in ("auto", *DTYPE_NAMES):
            yield Problem(f"There is no dtype {self.dtype!r}.", "Pass --dtype auto, bf16, f16 or f32.")
        elif (dtype := DTYPE_NAMES.get(self.dtype)) and dtype not in EP_DTYPES.get(self.ep, DType):
            fix = f"Pass --dtype {' or '.join(EP_DTYPES[self.ep])}, or another --ep."
            yield Problem(f"ONNX Runtime has no {dtype} attention kernel on {self.ep.upper()}.", fix)

    def _size_problems(self) -> Iterator[Problem]:
        yield from _count("--context-length", self.context_length, 2, MAX_POSITIONS)
        yield from _count("--max-batch-size", self.max_batch_size, 1, MAX_BATCH_SIZE)
        if self.block_size not in (None, *BLOCK_SIZES):
            cause = f"--block-size is {self.block_size}; the kernel takes a power of two from 16 to {BLOCK_SIZES[-1]}."
            yield Problem(cause, f"Leave it out, or pass {BLOCK_SIZE}.")
        if self.yarn is not None and not 1 < self.yarn <= 1024:
            yield Problem(f"--yarn is {self.yarn}.", "Pass a factor above 1 and up to 1024; Qwen's cards use 4.")
        if self.gpu_memory is not None and not _bytes(self.gpu_memory):
            yield Problem(f"--gpu-memory is {self.gpu_memory!r}.", "Pass a size with its unit, such as 24GB or 22GiB.")
        if self.gpu_memory is not None and (self.ep != "cuda" or (self.block_size or BLOCK_SIZE) < BLOCK_SIZE):
            cause = f"--gpu-memory sizes a paged cache on CUDA, with blocks of {BLOCK_SIZE} tokens or more."
            yield Problem(cause, "Pass --ep cuda, and no smaller --block-size.")

    def _quantization_problems(self, prequantized: bool) -> Iterator[Problem]:
        if self.quantize not in (None, *WEIGHT_FORMATS):
            yield Problem(f"There is no weight format {self.quantize!r}.", "Pass --quantize int4, int8, fp8 or none.")
        elif prequantized and self.quantize not in (None, "none"):
            cause = f"The checkpoint is quantized already, and --quantize {self.quantize} would round it again."
            yield Problem(cause, "Drop --quantize to keep its format, or export the unquantized checkpoint.")
        for name, value in (("--quantize", self.quantize), ("--kv-cache", self.kv_cache)):
            if value == "fp8" and self.ep == "cpu":
                yield Problem(f"ONNX Runtime has no kernel for {name} fp8 on CPU.", f"Pass {name} int8, or --ep cuda.")
        if self.kv_cache is None:
            return
        if self.kv_cache not in CACHE_TYPES:
            yield Problem(f"There is no cache type {self.kv_cache!r}.", "Pass --kv-cache int8 or fp8.")
        if self.gpu_memory is not None:
            cause = "A prompt widens an 8-bit cache into scratch memory, which --gpu-memory cannot predict."
            yield Problem(cause, "Drop --gpu-memory or --kv-cache.")
        if find_spec("onnxruntime") is None:
            cause = "--kv-cache finds its scales by running the model, and ONNX Runtime is not installed."
            yield Problem(cause, "Install mobius with its cpu or its cuda extra.")


def default_block(target: Target, config: DecoderConfig) -> int:
    """The target's, or half of it where only that lets decode steps lie inside a sliding window."""
    whole, half = target.block_size, target.block_size // 2
    attention = (layer.attention.heads for layer in config.layers if isinstance(layer.attention, Attention))
    gains = any(
        reach(window, half) > reach(window, whole) and half >= heads.flash_block
        for heads in attention
        if (window := heads.window_within(target.context_length))
    )
    return half if gains and target.cuda and target.paged and not (target.kv_cache or target.gpu_memory) else whole


def _bytes(size: int | str | None) -> int | None:
    """From bytes, or from text such as "24GB" (powers of 1000) or "22.5 GiB" (of 1024)."""
    if not isinstance(size, str):
        return size if size and 0 < size < 1 << 50 else None
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([MG])(I?)B?", size.strip().upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** "  MG".index(match[2])) if match else None


def _count(name: str, value: int | None, least: int, most: int) -> Iterator[Problem]:
    if value is not None and not least <= value <= most:
        yield Problem(f"{name} is {value}.", f"Pass a whole number from {least} to {most:,}.")
