"""The one wrapper of GenAI's Engine, which does all the scheduling and paging."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mobius.components.errors import MobiusError, Problem, Refused
from mobius.exporter.runtime.settings import read_config, uses_cuda

Request = Any  # GenAI's own; it has no type stubs


@dataclass(frozen=True)
class Sampling:
    """The settings of one reply, under GenAI's names. One that is unset keeps the package's default."""

    max_generated_tokens: int
    min_generated_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy, and anything higher turns sampling on
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    json_schema: str | None = None  # the reply is JSON that fits it


class Event(NamedTuple):
    request: Request  # None if the Engine undid the whole step, as it does when a grammar fails
    token: int | None
    finish: str | None  # "stop" or "length" on a request's last event, which also closes it
    cached_prompt_tokens: int = 0  # on the last event: how much of the prompt the prefix cache held


@contextmanager
def loading(package: Path, overlay: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """GenAI and the package's model. A failure in the block counts as a failure to load."""
    cuda = uses_cuda(config := read_config(package))
    og = _import_genai(cuda)
    try:
        settings = og.Config(str(package))
        if not cuda and "intra_op_num_threads" not in config["model"]["decoder"].get("session_options", {}):
            settings.overlay(json.dumps({"model": {"decoder": {"session_options": _all_cores()}}}))
        settings.overlay(json.dumps(overlay))
        yield og, og.Model(settings)
    except RuntimeError as error:
        fix = "Check that all of its files are there and whole."
        if cuda:
            fix += " A CUDA package needs an NVIDIA GPU with room for it; without one, export with --ep cpu."
        raise MobiusError(Problem(f"GenAI could not load {package}: {error}", fix)) from None


def _all_cores() -> dict[str, int]:
    """GenAI takes half of the machine's CPUs, up to 16, whether or not they share cores or are ours to use."""
    import joblib

    return {"intra_op_num_threads": min(joblib.cpu_count(only_physical_cores=True), 16)}


class Engine:
    """Serves a paged or a dynamic package. Only the thread that made it may call it."""

    def __init__(self, package: Path, overlay: dict[str, Any] | None = None) -> None:
        """`overlay` overrides parts of the package's genai_config.json."""
        self.config = read_config(package)
        with loading(package, overlay or {}) as (self._og, self._model):
            self._engine = self._og.Engine(self._model)
        self._open: set[Request] = set()  # GenAI cancels a request that nothing refers to
        context_length: int = self.config["model"]["context_length"]
        self.capabilities = self._engine.get_capabilities()
        self._events = self._engine.create_event_buffer(max(1024, 8 * self.capabilities.configured_max_batch_size))
        self.max_length = min(context_length, self.capabilities.max_request_length or context_length)
        self.max_drafts: int = self._engine.max_draft_tokens_per_proposal()  # 0 if the package cannot check any

    @property
    def busy(self) -> bool:
        return bool(self._engine.has_pending_requests())

    def speculative_stats(self) -> dict[str, Any]:
        """GenAI's counts of the drafts that it has checked so far, whoever proposed them."""
        return dict(self._engine.get_speculative_stats())

    def submit(self, prompt: Sequence[int], sampling: Sampling) -> Request:
        """Queue a request."""
        if not 0 < len(prompt) < self.max_length:
            cause = f"The prompt has {len(prompt):,} tokens; this package takes 1 to {self.max_length - 1:,}."
            raise Refused(Problem(cause, "Change the prompt, or export with a larger --context-length."))
        # A dynamic package allocates its cache for this many tokens at once.
        limits = self._og.RequestOptions()
        limits.set_max_session_tokens(min(len(prompt) + sampling.max_generated_tokens, self.max_length))
        request = self._engine.create_request(options=limits)
        options = self._og.TurnOptions(request)
        for name, value in vars(sampling).items():
            if value is not None and name != "json_schema":
                getattr(options, f"set_{name}")(value)
        if sampling.top_k == 0:  # which means no limit, but makes GenAI sample from outside top_p
            options.set_top_k(self.config["model"]["vocab_size"])
        if sampling.temperature is not None:
            options.set_do_sample(sampling.temperature > 0)
        try:
            if sampling.json_schema:
                options.set_guidance("json_schema", sampling.json_schema)
            request.begin_turn(np.asarray(prompt, np.int32), options)
        except RuntimeError as error:
            request.close()
            raise Refused(Problem(f"The Engine refused the request: {error}", "Change its settings.")) from None
        self._open.add(request)
        return request

    def propose(self, request: Request, tokens: Sequence[int]) -> None:
        """Have the next step check these guesses at a decoding request's next tokens, in place of any others."""
        request.set_draft_tokens(np.asarray(tokens, np.int32))

    def close(self, request: Request) -> None:
        """Cancel a request, and free its slot and its pages."""
        if request in self._open:
            self._open.remove(request)
            request.close()

    def step(self) -> list[Event]:
        """Run the model once. With drafts, a request may get several events."""
        flag, events = self._og.EngineEventFlags, []
        has_token, finished, failed, blocked = map(
            int, (flag.TOKEN, flag.TURN_FINISHED, flag.FAILED, flag.CAPACITY_BLOCKED)
        )
        for event in self._engine.run(self._events):
            flags, request, finish, cached = int(event.flags), event.request, None, 0
            if flags & failed:
                fix = "Check the device's free memory, and the runtime's messages above."
                raise MobiusError(Problem(f"The Engine failed: {event.error_code.name}.", fix))
            if flags & blocked:
                raise MobiusError(Problem("The requests outgrew the cache.", "Send fewer or shorter ones at once."))
            if flags & finished:
                finish = "stop" if event.finish_reason == self._og.FinishReason.EOS else "length"
                cached = event.usage.cached_prompt_tokens
            events.append(Event(request, event.token if flags & has_token else None, finish, cached))
        for event in events:
            if event.finish:
                self.close(event.request)
        return events

    def run(self) -> Iterator[Event]:
        """Step until every request has finished."""
        while self.busy:
            yield from self.step()

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
        """The replies to several prompts, served together. An end-of-sequence token is not part of a reply."""
        replies: dict[Request, list[int]] = {self.submit(prompt, sampling): [] for prompt in prompts}
        for event in self.run():
            if event.token is not None:
                replies[event.request].append(event.token)
        return list(replies.values())


def _import_genai(cuda: bool) -> Any:
    extra = "cuda" if cuda else "cpu"
    try:
        import onnxruntime
        import onnxruntime_genai
    except ImportError:
        fix = f'Install mobius with its {extra} extra: pip install ".[{extra}]" in its folder.'
        raise MobiusError(Problem("ONNX Runtime GenAI is not installed.", fix)) from None
    if cuda and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        fix = "Install mobius with its cuda extra, in place of the cpu one; or export with --ep cpu."
        raise MobiusError(Problem("The package is for CUDA, and this ONNX Runtime is the CPU build.", fix))
    if cuda:
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
    return onnxruntime_genai
