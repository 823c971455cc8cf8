"""Text to tokens and back, with a package's own tokenizer and chat template."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from mobius.exporter.jsonfile import read_object

Message = dict[str, Any]


class Text:
    def __init__(self, package: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(package / "tokenizer.json"))
        self._template = read_object(package / "tokenizer_config.json").get("chat_template", "")
        if (package / "chat_template.jinja").is_file():
            self._template = (package / "chat_template.jinja").read_text(encoding="utf-8")

    @property
    def has_template(self) -> bool:
        return bool(self._template)

    def encode(self, text: str) -> list[int]:
        """Plain text, with the special tokens that the tokenizer adds to it."""
        return list(self._tokenizer.encode(text).ids)

    def render_chat(self, messages: list[Message], tools: list[Any] | None = None, **variables: Any) -> str:
        """The prompt that asks for the assistant's next message. Raises `Refused` if the template rejects the chat."""
        template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(self._template)
        return template.render(messages=messages, tools=tools, add_generation_prompt=True, **variables)

    def encode_chat(self, messages: list[Message], tools: list[Any] | None = None, **variables: Any) -> list[int]:
        prompt = self.render_chat(messages, tools, **variables)
        return list(self._tokenizer.encode(prompt, add_special_tokens=False).ids)

    def decoder(self) -> Callable[[int], str]:
        """A function from each next token to the text that it completes, which is empty inside a character."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""
