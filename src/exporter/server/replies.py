"""From a request's tokens to OpenAI's response, whole or as a stream of chunks."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from mobius.exporter.server.bodies import Chat
from mobius.exporter.server.errors import ApiError
from mobius.exporter.server.link import Ticket
from mobius.exporter.server.orders import Model, Order
from mobius.exporter.server.parsing import Delta, Stops


class Reply:
    def __init__(self, model: Model, order: Order, ticket: Ticket) -> None:
        self._order, self._ticket, self._decode = order, ticket, model.text.decoder()
        self._chat = chat = isinstance(order.body, Chat)
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion" + ".chunk" * order.body.stream) if chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }
        self.tokens = 0

    async def whole(self) -> str:
        deltas = [pair async for pair in self._deltas()]
        content, reasoning = ("".join(d.get(key, "") for d, _ in deltas) for key in ("content", "reasoning_content"))
        calls = [call for delta, _ in deltas for call in delta.get("tool_calls", [])]
        message: Delta = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        return json.dumps({**self._head, "choices": [self._choice("message", message, deltas[-1][1])], **self._usage()})

    async def chunks(self) -> AsyncIterator[str]:
        """Server-sent events. An error after the first of them can only be another."""
        first: Delta = {"role": "assistant"}
        try:
            async for delta, finish in self._deltas():
                # Some clients read nothing else from the chunk that has the finish reason.
                yield self._event(choices=[self._choice("delta", first | delta, None)])
                first = {}
                if finish:
                    yield self._event(choices=[self._choice("delta", {}, finish)])
        except ApiError as error:
            yield f"data: {error.json}\n\n"
            raise
        if self._order.body.stream_options.include_usage:
            yield self._event(choices=[], **self._usage())
        yield "data: [DONE]\n\n"

    async def _deltas(self) -> AsyncIterator[tuple[Delta, str | None]]:
        stop, fields, finish, whole = self._order.body.stop, self._order.fields, None, []
        stops = Stops([stop] if isinstance(stop, str) else stop)
        while not finish:
            (tokens, finish), text = await self._ticket.take(), ""
            for token in tokens:
                self.tokens += 1
                text += stops.feed(self._decode(token))
                if stops.found:
                    finish = "stop"
                    break
            if self._order.sampling.json_schema:
                whole.append(text)
                if finish == "stop":
                    _check_json("".join(whole))
            delta = fields.feed(text + stops.flush() if finish else text, last=bool(finish))
            yield delta, "tool_calls" if finish == "stop" and fields.calls else finish

    def _choice(self, key: str, message: Delta, finish: str | None) -> dict[str, Any]:
        value = {key: message} if self._chat else {"text": message.get("content", "")}
        return {"index": 0, **value, "logprobs": None, "finish_reason": finish}

    def _usage(self) -> dict[str, Any]:
        prompt, reply = len(self._order.prompt), self.tokens
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}}

    def _event(self, **values: Any) -> str:
        return f"data: {json.dumps(self._head | values)}\n\n"


def _check_json(text: str) -> None:
    """At a dead end, a grammar stops the reply as if it were complete."""
    try:
        json.loads(text)
    except ValueError:
        raise ApiError(400, "The JSON schema allows no way to finish the reply.") from None
