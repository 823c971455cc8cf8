"""The routes, and the course of one request."""

import asyncio
import logging
import os
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mobius.components.errors import Refused
from mobius.exporter.server.bodies import Chat, Completion
from mobius.exporter.server.errors import ApiError
from mobius.exporter.server.guard import Guard
from mobius.exporter.server.link import FAILED, Link, Ticket
from mobius.exporter.server.metrics import Metrics
from mobius.exporter.server.orders import Model, Order
from mobius.exporter.server.replies import Reply

BODY_SECONDS = 60
QUICK_BYTES = 8192  # such a body is tokenized sooner than a thread would get its turn


def create_app(
    package: Path, api_key: str | None = None, name: str | None = None, max_queue: int = 512, draft: bool | Path = True
) -> FastAPI:
    """The app's lifespan starts and stops the Engine. `app.state.link.healthy` is what /health reports."""
    name = name or Path(os.path.normpath(package.absolute())).name  # a link's own name, not its target's
    model, link = Model(package, name), Link(package, max_queue, draft)
    metrics, created = Metrics(link), int(time.time())
    app = FastAPI(
        lifespan=lambda _: link.running(),
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.link, app.state.name = link, model.name
    app.add_middleware(Guard, api_key=api_key)
    for path, kind in (("/v1/chat/completions", Chat), ("/v1/completions", Completion)):
        endpoint: Any = Endpoint(kind, model, link, metrics)
        app.router.add_route(path, endpoint, ["POST"])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        card = {"id": model.name, "object": "model", "created": created, "owned_by": "mobius"}
        return {"object": "list", "data": [{**card, "max_model_len": link.limits["max_length"]}]}

    @app.get("/health")
    async def health() -> Response:
        return Response() if link.healthy else ApiError(503, FAILED).response()

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


@dataclass(frozen=True)
class Endpoint:
    """A plain ASGI app, so that one `with` block spans a request from its first byte to its last."""

    kind: type[Chat] | type[Completion]
    model: Model
    link: Link
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status = Request(scope, receive, send), 200
        try:
            with self.link.ticket() as ticket:
                await self._answer(request, ticket, send)
        except Exception as caught:
            error = _api_error(caught)
            status = error.status
            if scope.get("mobius.streaming"):
                await send({"type": "http.response.body"})
            else:
                await error.response()(scope, receive, send)
        self.metrics.requests.labels(status).inc()

    async def _answer(self, request: Request, ticket: Ticket, send: Send) -> None:
        start, max_length = time.monotonic(), self.link.limits["max_length"]
        data = await _read_body(request, max(1 << 20, 32 * max_length))
        quick = len(data) < QUICK_BYTES
        order = self._order(data, max_length) if quick else await asyncio.to_thread(self._order, data, max_length)
        reply, watcher = Reply(self.model, order, ticket), asyncio.create_task(_watch(request, ticket))
        try:
            self.link.submit(ticket, order.prompt, order.sampling, order.open_ended)
            await ticket.changed.wait()  # the status line waits too, since the Engine may yet refuse
            if ticket.error:
                raise ticket.error
            self.metrics.first.observe(time.monotonic() - start)
            self.metrics.tokens.labels("prompt").inc(len(order.prompt))
            if order.body.stream:
                request.scope["mobius.streaming"] = True
                headers = {"Cache-Control": "no-cache"}
                await StreamingResponse(reply.chunks(), 200, headers, "text/event-stream").stream_response(send)
            else:
                await Response(await reply.whole(), media_type="application/json")(request.scope, request.receive, send)
            self.metrics.whole.observe(time.monotonic() - start)
        finally:
            watcher.cancel()
            self.metrics.tokens.labels("completion").inc(reply.tokens)

    def _order(self, data: bytearray, max_length: int) -> Order:
        return self.model.order(self.kind.model_validate_json(data), max_length)


async def _read_body(request: Request, limit: int) -> bytearray:
    data = bytearray()
    async with asyncio.timeout(BODY_SECONDS):
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise ApiError(413, f"The body is over {limit:,} bytes. Send a shorter prompt.")
    return data


async def _watch(request: Request, ticket: Ticket) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    ticket.fail(499, "The client has gone.")


def _api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ClientDisconnect():
            return ApiError(499, "The client has gone.")
        case TimeoutError():
            return ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.")
        case Refused():
            return ApiError(400, " ".join(f"{problem.cause} {problem.fix}" for problem in error.problems))
        case ValidationError():
            found = (f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in error.errors()[:3])
            return ApiError(400, "; ".join(found))
    # An exception's message could quote the prompt, so only its type and its frames are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__package__).error("A request raised %s:\n%s", type(error).__name__, frames)
    return ApiError(500, "The server failed on this request.")
