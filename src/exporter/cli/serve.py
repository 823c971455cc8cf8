from importlib.util import find_spec
from pathlib import Path

import click

from mobius.components.errors import MobiusError, Problem
from mobius.exporter.cli.common import PACKAGE, draft_option, drafting, no_draft_option


@click.command()
@click.argument("out", type=PACKAGE)
@click.option("--host", default="127.0.0.1", metavar="H", help="Any address but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="P", help="0 picks a free one.")
@click.option("--api-key", envvar="MOBIUS_API_KEY", show_envvar=True, metavar="K", help="What clients must send.")
@click.option("--name", metavar="NAME", help="The model's name in the API.  [default: the folder's]")
@click.option("--max-queue", type=click.IntRange(min=0), default=512, metavar="N", help="Requests beyond a full batch.")
@draft_option
@no_draft_option
def serve(
    out: Path,
    host: str,
    port: int,
    api_key: str | None,
    name: str | None,
    max_queue: int,
    draft: Path | None,
    no_draft: bool,
) -> None:
    """Serve the package OUT over OpenAI's HTTP API."""
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        fix = 'Install mobius with its serve extra: pip install ".[serve]" in its folder.'
        raise MobiusError(Problem("The HTTP server's libraries are not installed.", fix))
    from mobius.exporter.server import main

    main.serve(out, host, port, api_key, name, max_queue, drafting(draft, no_draft))
