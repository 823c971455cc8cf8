"""`mobius serve`: bind, warm up, serve, drain."""

import asyncio
import gc
import signal
import socket
from pathlib import Path

import click
import uvicorn
from fastapi import FastAPI

from mobius.components.errors import MobiusError, Problem, Refused
from mobius.exporter.server.app import create_app
from mobius.exporter.server.guard import is_loopback

DRAIN_SECONDS = 600


def serve(
    package: Path, host: str, port: int, api_key: str | None, name: str | None, max_queue: int, draft: bool | Path
) -> None:
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise Refused(Problem("The API key cannot be sent in a header.", "Use printable ASCII, with no spaces."))
    try:
        # IPv4 first, which is what most clients try for a name that has both.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not (api_key or is_loopback(str(address[0]))):
            fix = "Set MOBIUS_API_KEY or pass --api-key; or leave --host out."
            raise Refused(Problem(f"Other machines could reach {host}, and there is no API key.", fix))
        app = create_app(package, api_key, name, max_queue, draft)
        listener = socket.socket(family, kind, protocol)  # asyncio turns off Nagle's delay only for a named protocol
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        raise MobiusError(Problem(f"Cannot listen on {host}:{port}: {error}", "Change --host or --port.")) from None
    with listener:
        asyncio.run(_run(app, listener))


async def _run(app: FastAPI, listener: socket.socket) -> None:
    """The lifespan runs here, since uvicorn would report a package that does not load with a traceback."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    async with app.state.link.running():
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)  # uvicorn raises the signal again once it has drained
        gc.freeze()  # a full collection would otherwise walk every imported module, and pause all streams
        host, port = listener.getsockname()[:2]
        click.echo(f"Serving {app.state.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        await server.serve([listener])
