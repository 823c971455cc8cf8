"""The requests to a dynamic package that need og.Generator.

The Engine cannot run such a package if it has recurrent layers. Nor can it split a prompt, whose logits take 2.4 GB
for 4,000 of Qwen's tokens.
"""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mobius.components.errors import MobiusError, Problem
from mobius.exporter.runtime.engine import Engine, Event, Request, Sampling
from mobius.exporter.runtime.settings import is_recurrent, paged_settings, read_config, uses_cuda

CHUNK = 512  # tokens of a prompt in one step, on a CPU


def open_engine(package: Path, overlay: dict[str, Any] | None = None) -> Engine:
    """Whatever serves the package."""
    return (Engine if paged_settings(read_config(package)) else Generators)(package, overlay)


class Generators(Engine):
    """Serves such requests one at a time, each as the Python generator of its tokens. The Engine has the others."""

    def __init__(self, package: Path, overlay: dict[str, Any] | None = None) -> None:
        super().__init__(package, overlay)
        self._queue: deque[Request] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._queue) or super().busy

    def submit(self, prompt: Sequence[int], sampling: Sampling) -> Request:
        chunk = len(prompt) if uses_cuda(self.config) else CHUNK
        if len(prompt) <= chunk and not is_recurrent(self.config):
            return super().submit(prompt, sampling)
        # The Engine still refuses a bad length, setting or schema. It takes no seed here.
        super().close(super().submit(prompt, replace(sampling, seed=None)))
        self._queue.append(self._reply(prompt, sampling, chunk))
        return self._queue[-1]

    def close(self, request: Request) -> None:
        super().close(request)
        if request in self._queue:
            self._queue.remove(request)
            request.close()

    def step(self) -> list[Event]:
        if not self._queue:
            return super().step()
        request = self._queue[0]
        try:
            token, finish = next(request)
        except RuntimeError as error:
            raise MobiusError(Problem(f"GenAI failed: {error}", "Check the device's free memory.")) from None
        if finish:
            self.close(request)
        return [Event(request, token, finish)]

    def _reply(self, prompt: Sequence[int], sampling: Sampling, chunk: int) -> Generator[tuple[int | None, str | None]]:
        model, most = self.config["model"], min(sampling.max_generated_tokens, self.max_length - len(prompt))
        search = {
            "max_length": len(prompt) + most,
            "min_length": len(prompt) + min(sampling.min_generated_tokens or 0, most),
            "do_sample": None if sampling.temperature is None else sampling.temperature > 0,
            "temperature": sampling.temperature or None,
            "top_k": model["vocab_size"] if sampling.top_k == 0 else sampling.top_k,
            "top_p": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
            "random_seed": None if sampling.seed is None else sampling.seed % 2**31,
        }
        settings = self._og.GeneratorParams(self._model)
        settings.set_search_options(**{name: value for name, value in search.items() if value is not None})
        if sampling.json_schema:
            settings.set_guidance("json_schema", sampling.json_schema)
        generator = self._og.Generator(self._model, settings)
        # The last token goes in alone: at the end of a longer step, a pad id would count as padding.
        cuts = sorted({*range(chunk, len(prompt), chunk), len(prompt) - 1} - {0})
        for part in np.split(np.asarray(prompt, np.int32), cuts):
            generator.append_tokens(part)
        for count in range(1, most + 1):
            try:
                generator.generate_next_token()
            except RuntimeError:
                if not sampling.json_schema:
                    raise
                yield None, "stop"  # a grammar at a dead end; the caller finds that the JSON is not whole
            if (token := int(generator.get_next_tokens()[0])) in np.ravel(model["eos_token_id"]):
                yield None, "stop"
            yield token, "length" if count == most else None
