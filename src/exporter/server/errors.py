"""A request's failure, in the form that OpenAI's clients read."""

import json

from starlette.responses import Response


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.json = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": None}})

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(self.json, self.status, headers, "application/json")
