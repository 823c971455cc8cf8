"""`mobius run`: one reply, or a conversation on standard input."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click

from mobius.exporter.runtime.engine import Engine, Sampling
from mobius.exporter.runtime.text import Message, Text


def chat(package: Path, prompt: str | None, max_tokens: int, temperature: float | None) -> None:
    """A model with no chat template continues each prompt as plain text."""
    engine, text = Engine(package), Text(package)
    messages: list[Message] = []
    for content in _typed_lines() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": content})
        # The whole conversation goes in again, since a template may rewrite earlier turns. The prefix cache holds most.
        tokens = text.encode_chat(messages) if text.has_template else text.encode(content)
        engine.submit(tokens, Sampling(max_tokens, temperature=temperature))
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
    interactive = sys.stdin.isatty()
    if interactive:
        click.echo("Type a message. Ctrl-D ends the conversation.", err=True)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if line.strip():
            yield line
