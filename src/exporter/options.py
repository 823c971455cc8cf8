"""The options of an export as the user gave them, and the combinations that the runtimes take."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mobius.components.dtypes import DType
from mobius.components.errors import Problem
from mobius.tasks.raw import MAX_POSITIONS
from mobius.tasks.task import FEATURES, PAGED_ATTENTION, Target

RUNTIMES = ("ort-genai", "onnx-genai")
EP_DTYPES = {"cuda": (DType.BF16, DType.F16), "cpu": (DType.F32, DType.F16)}  # the first is the default
DTYPE_NAMES = {
    **dict.fromkeys(("bf16", "bfloat16"), DType.BF16),
    **dict.fromkeys(("f16", "fp16", "float16"), DType.F16),
    **dict.fromkeys(("f32", "fp32", "float32"), DType.F32),
}
BLOCK_SIZE = 256  # the smallest that reaches FlashAttention at every head size
MAX_BLOCK_SIZE = 4096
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

    def target(self, default_length: int, stored: DType | None = None) -> Target:
        """Fill in the defaults. `stored` is the checkpoint's own type, once that is known."""
        cuda = self.ep != "cpu"
        auto = (DType.F16 if stored is DType.F16 else DType.BF16) if cuda else DType.F32
        return Target(
            features=self.features,
            ep=self.ep,
            dtype=DTYPE_NAMES.get(self.dtype, auto),
            runtime=self.runtime,
            context_length=self.context_length or default_length,
            block_size=self.block_size or BLOCK_SIZE,
            max_batch_size=self.max_batch_size or (64 if cuda else 16),
            yarn=self.yarn,
            gpu_memory=_bytes(self.gpu_memory),
        )

    def problems(self) -> Iterator[Problem]:
        paged = PAGED_ATTENTION in self.features
        for feature in self.features:
            if feature not in FEATURES:
                yield Problem(f"There is no feature {feature!r}.", f"Choose from: {', '.join(FEATURES)}.")
        if self.runtime not in RUNTIMES:
            yield Problem(f"There is no runtime {self.runtime!r}.", f"Pass --runtime {' or '.join(RUNTIMES)}.")
        elif paged and self.runtime != "ort-genai":
            fix = f"Pass --runtime ort-genai, or leave out --features {PAGED_ATTENTION}."
            yield Problem(f"The {self.runtime} runtime cannot serve PagedAttention.", fix)
        if self.ep not in EP_DTYPES:
            yield Problem(f"The execution provider {self.ep!r} is not supported.", "Pass --ep cuda or --ep cpu.")
        if self.dtype not in ("auto", *DTYPE_NAMES):
            yield Problem(f"There is no dtype {self.dtype!r}.", "Pass --dtype auto, bf16, f16 or f32.")
        elif (dtype := DTYPE_NAMES.get(self.dtype)) and dtype not in EP_DTYPES.get(self.ep, DType):
            fix = f"Pass --dtype {' or '.join(EP_DTYPES[self.ep])}, or another --ep."
            yield Problem(f"ONNX Runtime has no {dtype} attention kernel on {self.ep.upper()}.", fix)

        yield from _count("--context-length", self.context_length, 2, MAX_POSITIONS)
        yield from _count("--max-batch-size", self.max_batch_size, 1, MAX_BATCH_SIZE)
        if self.block_size is not None and self.block_size not in (
            1 << n for n in range(4, MAX_BLOCK_SIZE.bit_length())
        ):
            cause = f"--block-size is {self.block_size}; the kernel takes a power of two from 16 to {MAX_BLOCK_SIZE}."
            yield Problem(cause, f"Leave it out to get {BLOCK_SIZE}.")
        for name, value in (("--block-size", self.block_size), ("--max-batch-size", self.max_batch_size)):
            if value is not None and not paged:
                yield Problem(
                    f"{name} applies only to a paged cache.", f"Add --features {PAGED_ATTENTION}, or drop it."
                )
        if self.yarn is not None and not 1 < self.yarn <= 1024:
            yield Problem(f"--yarn is {self.yarn}.", "Pass a factor above 1 and up to 1024; Qwen's cards use 4.")
        if self.gpu_memory is not None:
            if not _bytes(self.gpu_memory):
                yield Problem(
                    f"--gpu-memory is {self.gpu_memory!r}.", "Pass a size with its unit, such as 24GB or 22GiB."
                )
            if not paged or self.ep != "cuda" or (self.block_size or BLOCK_SIZE) < BLOCK_SIZE:
                cause = f"--gpu-memory sizes a paged cache on CUDA, with blocks of {BLOCK_SIZE} tokens or more."
                yield Problem(cause, f"Pass --features {PAGED_ATTENTION} and --ep cuda, and no smaller --block-size.")


def _bytes(size: int | str | None) -> int | None:
    """From bytes, or from text such as "24GB" (powers of 1000) or "22.5 GiB" (of 1024)."""
    if not isinstance(size, str):
        return size if isinstance(size, int) and 0 < size < 1 << 50 else None
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([MG])(I?)B?", size.strip().upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** "  MG".index(match[2])) if match else None


def _count(name: str, value: int | None, least: int, most: int) -> Iterator[Problem]:
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        yield Problem(f"{name} is {value!r}.", f"Pass a whole number from {least} to {most:,}.")
