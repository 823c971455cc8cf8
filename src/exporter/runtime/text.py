"""Text to tokens and back, with a package's own tokenizer and chat template."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer

from mobius.components.errors import Problem, Refused
from mobius.exporter import template
from mobius.exporter.jsonfile import read_object

Message = dict[str, Any]

# A reply's structure, which stays in its text even where a tokenizer calls these tokens special.
MARKUP = {"<think>", "</think>", "<tool_call>", "</tool_call>"}


class Text:
    def __init__(self, package: Path) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(package / "tokenizer.json"))
        except Exception as error:  # tokenizers raises no narrower type
            raise Refused(Problem(f"{package}'s tokenizer.json does not load: {error}", "Export it again.")) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._hidden = {i for i, token in added.items() if token.special and token.content not in MARKUP}
        config = read_object(package / template.CONFIG) if (package / template.CONFIG).is_file() else {}
        self._special = template.special_tokens(config)
        self._templates = {name: _compile(found) for name, found in template.find_templates(package, config).items()}

    @property
    def has_template(self) -> bool:
        return bool(self._templates)

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Plain text gets the special tokens that the tokenizer adds to it. A rendered chat has its own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Refused(Problem(f"The text is not valid Unicode: {error.reason}.", "Send it as UTF-8.")) from None
        # Unlike encode(), this lets other threads run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def render_chat(self, messages: list[Message], tools: list[Any] | None = None, **variables: Any) -> str:
        """The prompt that asks for the assistant's next message. Raises `Refused` if the template rejects the chat."""
        if not self._templates:
            raise Refused(Problem("The package has no chat template.", "Send plain text, or export a chat model."))
        if not messages:
            raise Refused(Problem("The chat is empty.", "Send at least one message."))
        defaults = {**self._special, "tools": tools, "documents": None, "add_generation_prompt": True}
        chosen = self._templates["tool_use" if tools is not None and "tool_use" in self._templates else "default"]
        try:
            return chosen.render({**defaults, **variables, "messages": list(map(_normalized, messages))})
        except Exception as error:  # a template is a program, and can fail in any way
            cause = f"The chat template rejects the chat: {error}"
            raise Refused(Problem(cause, "Check the messages' roles, order and content.")) from None

    def encode_chat(self, messages: list[Message], tools: list[Any] | None = None, **variables: Any) -> list[int]:
        return self.encode(self.render_chat(messages, tools, **variables), add_special_tokens=False)

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """A model with no chat template continues the last message as plain text."""
        return self.encode_chat(messages) if self.has_template else self.encode(messages[-1]["content"])

    def decoder(self) -> Callable[[int], str]:
        """A function from each next token to the text that it completes, which is empty inside a character."""
        # Tokens are decoded behind a letter, since some tokenizers drop the space that a text starts with.
        letter = self.encode("a", add_special_tokens=False)
        start = len(self._tokenizer.decode(letter, skip_special_tokens=False))
        tokens, sent = list(letter), start

        def step(token: int) -> str:
            nonlocal tokens, sent
            if token not in self._hidden:
                tokens.append(token)
            text = self._tokenizer.decode(tokens, skip_special_tokens=False)
            piece = text.rstrip("\ufffd")[sent:]
            tokens, sent = (tokens, sent + len(piece)) if text.endswith("\ufffd") else (list(letter), start)
            return piece

        return step


def _compile(found: template.Template) -> jinja2.Template:
    try:
        return template.SANDBOX.from_string(found.text)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise Refused(Problem(f"{found.origin} is not a valid template: {error}", "Correct it.")) from None


def _normalized(message: Message) -> Message:
    """As transformers hands it to a template: with no null fields, and its reasoning under the usual names."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
