"""`mobius run`: one reply, or a conversation on standard input."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from mobius.components.errors import Problem, Refused
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.pool import load
from mobius.exporter.runtime.text import Message, Text


def chat(package: Path, prompt: str | None, max_tokens: int, temperature: float | None, draft: bool | Path) -> None:
    # On CUDA, the MoE and integer kernels time their variants at each new size of step: for seconds, if it is large.
    # One conversation never earns that back. The first can be told not to, and the second get only small steps.
    os.environ.setdefault("ORT_FORCE_DETERMINISTIC_MOE", "1")
    engine, _ = load(package, draft, {"engine": {"dynamic_batching": {"max_scheduled_tokens": 512}}})
    text = Text(package)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal's encoding lacks
    messages: list[Message] = []
    for content in _typed_lines() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": content})
        # The whole conversation goes in again, since a template may rewrite earlier turns. The prefix cache holds most.
        engine.submit(text.encode_prompt(messages), Sampling(max_tokens, temperature=temperature))
        decode, pieces, finish = text.decoder(), [], None
        for event in engine.run():
            finish = event.finish
            if event.token is not None:
                pieces.append(decode(event.token))
                click.echo(pieces[-1], nl=False)
        click.echo()
        if finish == "length":
            click.echo("(The reply was cut off by --max-tokens or by the context length.)", err=True)
        messages.append({"role": "assistant", "content": "".join(pieces)})


def _typed_lines() -> Iterator[str]:
    if sys.stdin is None:
        return
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing; a bare terminal also cuts lines at 4 KB)
        click.echo("Type a message. Ctrl-D ends the conversation.", err=True)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise Refused(
                Problem(f"The input is not {sys.stdin.encoding} text.", "Convert it, or change the locale.")
            ) from None
        if line.strip():
            yield line
