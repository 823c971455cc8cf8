from pathlib import Path

import click

from mobius.exporter.cli.common import PACKAGE, draft_option, drafting, no_draft_option


@click.command()
@click.argument("out", type=PACKAGE)
@click.argument("prompt", required=False)
@click.option("--max-tokens", type=click.IntRange(1, 1 << 24), default=2048, help="Longest reply.")
@click.option("--temperature", type=click.FloatRange(0, 100), help="0 is greedy.  [default: the model's]")
@draft_option
@no_draft_option
def run(
    out: Path, prompt: str | None, max_tokens: int, temperature: float | None, draft: Path | None, no_draft: bool
) -> None:
    """Stream a chat reply from the package OUT. With no PROMPT, hold a conversation."""
    from mobius.exporter.runtime.chat import chat

    chat(out, prompt, max_tokens, temperature, drafting(draft, no_draft))
