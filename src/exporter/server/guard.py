"""Who may call the server."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mobius.exporter.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    """With a key, whoever has it. With none, programs on this machine, but no web page that its browser shows."""

    app: ASGIApp
    api_key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope) if scope["type"] == "http" and scope["path"] != "/health" else None
        await (error.response() if error else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if self.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) and scheme.lower() == "bearer"
            return None if right else ApiError(401, "Send the server's API key as 'Authorization: Bearer KEY'.")
        # A page reaches loopback under its own name by DNS rebinding, or by a form or a script, which send an Origin.
        if "origin" in headers or not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
            return ApiError(403, "Without an API key, this server answers only programs that call it as localhost.")
        if scope["method"] == "POST" and not headers.get("content-type", "").lower().startswith("application/json"):
            return ApiError(415, "Send the header 'Content-Type: application/json'.")
        return None
