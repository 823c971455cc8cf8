"""Chat templates: which ones a folder has, and transformers' dialect of Jinja, in a sandbox."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from mobius.components.errors import Problem, Refused
from mobius.exporter.jsonfile import read_object, refuse_lfs_pointer

FILE = "chat_template.jinja"
NAMED_FILES = {"default": FILE, "tool_use": "additional_chat_templates/tool_use.jinja"}
OLD_FILE = "chat_template.json"
CONFIG = "tokenizer_config.json"
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Template:
    text: str
    origin: str  # for messages


def find_templates(folder: Path, config: dict[str, Any]) -> dict[str, Template]:
    """The "default" template and, where there is one, the "tool_use" template that replaces it when there are tools."""
    paths = {name: folder / file for name, file in NAMED_FILES.items() if (folder / file).is_file()}
    found = {name: Template(read_text(path, MAX_BYTES), str(path)) for name, path in paths.items()}
    found = found or _listed(config, folder / CONFIG)
    if not found and (folder / OLD_FILE).is_file():
        found = _listed(read_object(folder / OLD_FILE), folder / OLD_FILE)
    return found if "default" in found and found["default"].text else {}


def _listed(values: dict[str, Any], path: Path) -> dict[str, Template]:
    texts = values.get("chat_template") or {}
    if isinstance(texts, str):
        texts = {"default": texts}
    elif isinstance(texts, list) and all(isinstance(entry, dict) for entry in texts):
        texts = {str(entry.get("name")): entry.get("template") for entry in texts}
    if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise Refused(Problem(f"{path}: chat_template is neither text nor a list of named templates.", "Correct it."))
    return {name: Template(texts[name], f"The chat_template in {path}") for name in NAMED_FILES if name in texts}


def read_text(path: Path, max_bytes: int) -> str:
    """With no byte order mark, and with any line ending as a newline."""
    if path.stat().st_size > max_bytes:
        cause = f"{path} is over the limit of {max_bytes >> 20} MiB."
        raise Refused(Problem(cause, "Check that it is the right file."))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Refused(Problem(f"{path} is not UTF-8 text: {error}.", "Save it as UTF-8.")) from None
    refuse_lfs_pointer(text[:100].encode(), str(path))
    return text


def special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which are a template's variables."""
    extra = config.get("extra_special_tokens")
    named = {key: token for key, token in config.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str) and text}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and adds nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Serves no private attribute that a template has set: Python code outside the sandbox might call it."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


class _Dict:
    """Stands in for the type, whose unbound methods would let a template change the caller's messages."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


SANDBOX = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
SANDBOX.filters["tojson"] = _tojson
SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
SANDBOX.globals.update(namespace=_Namespace, dict=_Dict())
