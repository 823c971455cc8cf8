"""From a request's body to what the Engine is asked for. What cannot be honoured is a 400."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobius.components.errors import Refused
from mobius.exporter.runtime.engine import Sampling
from mobius.exporter.runtime.settings import read_config
from mobius.exporter.runtime.text import Text
from mobius.exporter.server.bodies import Body, Chat, Completion, Format, Message
from mobius.exporter.server.errors import ApiError
from mobius.exporter.server.parsing import CALL, THINK, Fields

MAX_ITEMS = 10_000
_WIDE_ESCAPE = re.compile(r"\\(u(?!00[0-7])|U|x(?![0-7]))")  # in a pattern, of a character past ASCII
RESERVED = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class Order:
    body: Body
    prompt: list[int]
    sampling: Sampling
    open_ended: bool
    fields: Fields


class Model:
    def __init__(self, package: Path, name: str) -> None:
        self.name, self.config, self.text = name, read_config(package), Text(package)
        self._takes_tools = _takes_tools(self.text)

    def order(self, body: Chat | Completion, max_length: int) -> Order:
        if body.model not in (None, self.name):
            raise ApiError(404, f"This server has one model, {self.name!r}. Ask for it by that name.")
        schema, most = _schema(body.response_format), body.max_tokens
        if isinstance(body, Chat):
            _need(len({most, body.max_completion_tokens} - {None}) < 2, "max_tokens and max_completion_tokens differ.")
            most, (prompt, fields) = most or body.max_completion_tokens, self._chat(body, guided=bool(schema))
        else:
            prompt, fields = self._completion(body.prompt), Fields("content")
        room = max_length - len(prompt)
        _need(prompt and room > 0, f"The prompt has {len(prompt):,} tokens; this model takes 1 to {max_length - 1:,}.")
        limit = most or room
        _need(limit <= room, f"The prompt leaves room for {room:,} of {max_length:,} tokens. Lower max_tokens.")
        _need(body.min_tokens <= limit, f"min_tokens must be at most {limit:,}.")
        least = limit if body.ignore_eos else body.min_tokens
        _need(not (body.min_tokens and body.stop), "min_tokens cannot be combined with stop.")
        _need(not (schema and (least or body.stop)), "response_format excludes stop, min_tokens and ignore_eos.")
        choice = _choice(body, self.config.get("search", {}))
        sampling = Sampling(limit, least, repetition_penalty=body.repetition_penalty, json_schema=schema, **choice)
        # A grammar's state cannot be carried from one stretch to the next.
        return Order(body, prompt, sampling, most is None and not schema, fields)

    def _completion(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return self.text.encode(prompt)
        size = self.config["model"]["vocab_size"]  # any other id would fail the Engine for good
        valid = isinstance(prompt, list) and all(type(token) is int and 0 <= token < size for token in prompt)
        _need(valid, f"prompt must be one text, or one list of token ids from 0 to {size - 1}.")
        return list(prompt)

    def _chat(self, body: Chat, guided: bool) -> tuple[list[int], Fields]:
        tools = body.tools if body.tool_choice == "auto" else []
        for tool in tools:
            function = tool.get("function")
            named = tool.get("type") == "function" and isinstance(function, dict) and function.get("name")
            _need(named, 'A tool must be {"type": "function", "function": {"name": ...}}.')
            _need(not tool["function"].get("strict"), "A tool's arguments cannot be enforced; leave strict out.")
        used = tools or any(message.tool_calls for message in body.messages)
        _need(self._takes_tools or not used, "This model's chat template has no tool calls in one of Qwen's forms.")
        _need(not (tools and guided), "response_format cannot be combined with tools.")
        variables = body.chat_template_kwargs
        _need(not RESERVED & variables.keys(), f"chat_template_kwargs cannot set {', '.join(sorted(RESERVED))}.")
        messages = list(map(_message, body.messages))
        prompt = self.text.render_chat(messages, tools or None, **variables)
        thinking = prompt.rstrip().endswith(THINK)
        state = "content" if guided else "reasoning_content" if thinking else "start"
        return self.text.encode(prompt, add_special_tokens=False), Fields(state, tools)


def _need(condition: object, message: str) -> None:
    if not condition:
        raise ApiError(400, message)


def _takes_tools(text: Text) -> bool:
    tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
    try:
        prompt = text.render_chat([{"role": "user", "content": "Hello"}], [tool])
    except Refused:
        return False
    return any(f"{CALL}\n{start}" in prompt for start in ('{"name"', "<function="))


def _message(message: Message) -> dict[str, Any]:
    """In the form that templates expect: content as one text, and arguments as objects."""
    result, content = message.model_dump(exclude_none=True), message.content
    _need(content is not None or message.role == "assistant", f"A {message.role} message needs content.")
    result["role"] = "system" if message.role == "developer" else message.role
    result["content"] = "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
    for function in (call["function"] for call in result.get("tool_calls", [])):
        if isinstance(function["arguments"], str):
            try:
                function["arguments"] = json.loads(function["arguments"] or "{}")
            except (ValueError, RecursionError):
                raise ApiError(400, "A tool call's arguments are not valid JSON.") from None
    return result


def _choice(body: Body, defaults: dict[str, Any]) -> dict[str, Any]:
    """How each token is chosen. The Engine refuses sampling options on a greedy turn, and reads top_p = 0 as unset."""
    top_k = defaults.get("top_k") if body.top_k is None else max(body.top_k, 0)
    asked = body.top_p not in (None, 1) or (body.top_k or 0) > 1
    default = defaults.get("temperature", 1) if asked or defaults.get("do_sample") else 0
    temperature = default if body.temperature is None else body.temperature
    if temperature < 1e-4 or top_k == 1 or (body.top_p is not None and body.top_p < 1e-6):
        return {"temperature": 0}
    top_p = body.top_p or defaults.get("top_p") or 1
    seed = None if body.seed is None else body.seed % 2**64
    return {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}


def _schema(wanted: Format) -> str | None:
    _need((wanted.type == "json_schema") == bool(wanted.json_schema), "json_schema goes with the type json_schema.")
    if wanted.type == "text":
        return None
    schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
    # The Engine unrolls an array's bounds until memory runs out, and stalls when it must force part of a character.
    entries = list(_entries(schema))
    items = sum(abs(value) for key, value in entries if key in ("minItems", "maxItems") and type(value) in (int, float))
    _need(items <= MAX_ITEMS, f"A schema's minItems and maxItems may add up to {MAX_ITEMS:,}.")
    fixed = "".join(
        f"{key}{value}" for key, value in entries if key not in ("description", "title", "default", "examples")
    )
    escapes = any(key == "pattern" and _WIDE_ESCAPE.search(str(value)) for key, value in entries)
    _need(fixed.isascii() and not escapes, "A schema's property names, enums, constants and patterns must be ASCII.")
    # Given free whitespace, a model may write nothing else.
    layout = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}
    return json.dumps({**schema, "x-guidance": layout}, ensure_ascii=False)


def _entries(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every key of a JSON document, and every plain value with the key above it."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield name, None
            yield from _entries(value, key if key in ("const", "enum") else name)  # a literal's keys are not keywords
    elif isinstance(node, list):
        for value in node:
            yield from _entries(value, key)
    else:
        yield key, node
