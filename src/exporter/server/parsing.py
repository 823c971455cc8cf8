"""What a reply's text holds, found as it arrives: a stop string, Qwen's reasoning, and Qwen's tool calls."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>(?=\s*(</tool_call>|$))", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|$))", re.S)
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the template itself writes them

Delta = dict[str, Any]  # any of content, reasoning_content and tool_calls


class Stops:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held, self.found = strings, "", False

    def feed(self, text: str) -> str:
        if not self._strings:
            return text
        text = self._held + text
        if starts := [start for string in self._strings if (start := text.find(string)) >= 0]:
            self._held, self.found = "", True
            return text[: min(starts)]
        safe = _safe_length(text, self._strings)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


class Fields:
    """Sorts text into the fields of a message. The result does not depend on how the text is split."""

    def __init__(self, state: str, tools: Sequence[Any] = ()) -> None:
        """`state` is "start" where reasoning may come first, "reasoning_content" inside it, or "content"."""
        self._state, self._tools, self._text = state, tools, ""
        self._trim = state == "reasoning_content"  # drop the blank lines that follow a tag
        self.calls = 0

    def feed(self, text: str, last: bool) -> Delta:
        self._text += text
        delta: Delta = {}
        while self._advance(delta, last):
            pass
        return delta

    def _advance(self, delta: Delta, last: bool) -> bool:
        """Move text into `delta`. True if the state changed."""
        if self._state == "call":
            return self._call(delta, last)
        if self._state == "start":
            text = self._text.lstrip()
            if text.startswith(THINK):
                self._state, self._text, self._trim = "reasoning_content", text.removeprefix(THINK), True
            elif last or not THINK.startswith(text):
                self._state = "content"
            return self._state != "start"
        if self._trim:
            self._text = self._text.lstrip("\n")
            self._trim = not self._text
        text, tag = self._text, END_THINK if self._state != "content" else CALL if self._tools else None
        found = text.find(tag) if tag else -1
        if not tag or (last and found < 0):
            end = len(text.rstrip() if self.calls else text)
        else:
            end = len(text[: found if found >= 0 else _safe_length(text, [tag])].rstrip())
        if end:
            delta[self._state] = delta.get(self._state, "") + text[:end]
        self._text = text[end:]
        if found >= 0 and tag == END_THINK:
            self._state, self._text, self._trim = "content", text[found + len(END_THINK) :], True
        elif found >= 0:
            self._state = "call"
        return found >= 0

    def _call(self, delta: Delta, last: bool) -> bool:
        """A call is sent whole. One that never becomes valid is sent as the text that it is."""
        if (last or END_CALL in self._text) and (parsed := _parse_call(self._text, self._tools)):
            function, rest = parsed
            if rest.startswith(END_CALL) or (last and END_CALL.startswith(rest)):
                call = {"index": self.calls, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append(call)
                self._state, self._text, self.calls = "content", rest[len(END_CALL) :], self.calls + 1
                return True
        if last:
            delta["content"] = delta.get("content", "") + self._text
        return False


def _parse_call(text: str, tools: Sequence[Any]) -> tuple[dict[str, str], str] | None:
    """The function, and the text after it."""
    body = text.partition(CALL)[2].lstrip()
    try:
        call, end = _tagged_call(body, tools) or json.JSONDecoder().raw_decode(body)
        name, arguments = call["name"], call.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return (function, body[end:].lstrip()) if isinstance(name, str) and isinstance(arguments, dict) else None


def _tagged_call(body: str, tools: Sequence[Any]) -> tuple[dict[str, Any], int] | None:
    """Qwen3.5's form. A value is bare text, so only the tool's schema tells 7 from "7"."""
    if not (found := _FUNCTION.match(body)) or _PARAMETER.sub("", found[2]).strip():
        return None
    properties: dict[str, Any] = {}
    for tool in tools:
        match tool["function"]:
            case {"name": name, "parameters": {"properties": dict(declared)}} if name == found[1]:
                properties = declared
    arguments = {name: _typed(text, _types(properties.get(name))) for name, text in _PARAMETER.findall(found[2])}
    return {"name": found[1], "arguments": arguments}, found.end()


def _typed(text: str, types: list[Any]) -> Any:
    with suppress(ValueError):
        value = json.loads(_PYTHON.get(text, text))
        if "string" not in types or (value is None and "null" in types):
            return value
    return text


def _types(schema: Any) -> list[Any]:
    match schema:
        case {"type": kinds}:
            return kinds if isinstance(kinds, list) else [kinds]
        case {"anyOf": [*options]} | {"oneOf": [*options]}:
            return [kind for option in options for kind in _types(option)]
        case {"enum": [str(), *_]}:
            return ["string"]
    return []


def _safe_length(text: str, tags: Sequence[str]) -> int:
    """How much of `text` cannot be the start of a tag."""
    starts = range(max(0, len(text) - max(map(len, tags))), len(text))
    return next((start for start in starts for tag in tags if tag.startswith(text[start:])), len(text))
