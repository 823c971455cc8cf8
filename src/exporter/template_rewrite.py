"""Rewrites a chat template so that GenAI's template engine renders what Jinja does. Nothing here runs the template.

That engine keeps the whitespace around tags, parses by other precedences and lacks some operations. So the template
is parsed by Jinja and written out again: all text quoted, all grouping explicit, each gap spelt in another way.
"""

from collections.abc import Iterable, Iterator

from jinja2 import TemplateSyntaxError
from jinja2 import nodes as n

from mobius.components.errors import Problem, Refused
from mobius.exporter.template import MAX_BYTES, SANDBOX, Template

MAX_CHARACTERS = 1 << 17
_TOO_LONG = Problem("The chat template, rewritten for GenAI, is over the limit of 1 MiB.", "Simplify the template.")

# What the engine has.
METHODS = {"capitalize", "endswith", "get", "items", "lstrip", "rstrip", "split", "startswith", "strip", "title"}
FILTERS = {
    *("count", "default", "dictsort", "indent", "int", "items", "join", "last", "length", "list", "lower", "map"),
    *("reject", "rejectattr", "safe", "select", "selectattr", "sort", "string", "tojson", "trim", "unique"),
}
TESTS = {
    *("boolean", "defined", "false", "float", "integer", "iterable", "mapping", "none", "number", "sequence"),
    *("string", "true", "undefined"),
}
VARIABLES = {"bos_token", "eos_token"}

# Filters and tests that it lacks or gets wrong for some values, in terms that mean the same to Jinja.
_RESPELT = {
    "|first": "({x}|list)[0]",
    "|length": "{x}|default('')|length",
    "|string": "({x}|tojson) if ({x} is float) else ({x}|default('')|string)",
    "|trim": "{x}|default('')|trim",
    "is sequence": "({x} is sequence) or ({x} is string) or ({x} is mapping)",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<="}
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def rewrite(templates: dict[str, Template], special: dict[str, str]) -> tuple[str, list[str]]:
    """One template that stands for the named ones, and what it uses that the engine still lacks."""
    writer = _Writer()
    bodies = {name: writer.template(template) for name, template in templates.items()}
    lines = bodies["default"]
    if "tool_use" in bodies:
        writer.names.add("tools")
        lines = [_tag("if tools is not none"), *bodies["tool_use"], _tag("else"), *lines, _tag("endif")]
    given = {"tools": "none", "documents": "none", **{name: _quote(text) for name, text in special.items()}}
    head = ["{#- Rewritten by mobius, so that ONNX Runtime GenAI renders it as Jinja does. -#}"]
    if "tools" in writer.names:
        head.append("{#- GenAI strips down the tools unless a template mentions tool.function. -#}")
    for name in sorted(writer.names & given.keys() - VARIABLES):
        head.append(_tag(f"if {name} is not defined") + _tag(f"set {name} = {given[name]}") + _tag("endif"))
    text = "\n".join([*head, *lines]) + "\n"
    if len(text.encode()) > MAX_BYTES:
        raise Refused(_TOO_LONG)
    return text, sorted(writer.lacking)


def _tag(text: str) -> str:
    return f"{{%- {text} -%}}"


def _quote(text: str) -> str:
    return f"'{text.translate(_ESCAPES)}'"


class _Writer:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.lacking: set[str] = set()
        self._loops = self._written = 0

    def template(self, template: Template) -> list[str]:
        if len(template.text) > MAX_CHARACTERS:
            cause = f"{template.origin} is over the limit of {MAX_CHARACTERS:,} characters."
            raise Refused(Problem(cause, "Check that it is the right template."))
        try:
            return [line for node in SANDBOX.parse(template.text).body for line in self.statement(node)]
        except TemplateSyntaxError as error:
            cause = f"{template.origin}, line {error.lineno}: {error.message}"
            raise Refused(Problem(cause, "Correct the template, or download it again.")) from None
        except RecursionError:
            raise Refused(Problem(f"{template.origin} nests too deeply.", "Simplify the template.")) from None

    def block(self, opening: str, body: Iterable[n.Node], closing: str = "") -> Iterator[str]:
        yield _tag(opening)
        yield from (f"  {line}" for node in body for line in self.statement(node))
        if closing:
            yield _tag(closing)

    def statement(self, node: n.Node) -> Iterator[str]:
        match node:
            case n.Output():
                yield from (f"{{{{- {self.expression(part)} -}}}}" for part in node.nodes)
            case n.If():
                yield from self.block(f"if {self.operand(node.test)}", node.body)
                for branch in node.elif_:
                    yield from self.block(f"elif {self.operand(branch.test)}", branch.body)
                yield from self.block("else", node.else_, "endif") if node.else_ else [_tag("endif")]
            case n.For():
                yield from self.loop(node)
            case n.Assign():
                yield _tag(f"set {self.target(node.target)} = {self.expression(node.node)}")
            case n.AssignBlock(filter=None):
                yield from self.block(f"set {self.target(node.target)}", node.body, "endset")
            case n.FilterBlock(filter=n.Filter(node=None)):
                yield from self.block(f"filter {self.applied(node.filter)}", node.body, "endfilter")
            case n.Macro():
                defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={self.operand(x)}" for x in node.defaults]
                parameters = ", ".join(x.name + default for x, default in zip(node.args, defaults, strict=True))
                yield from self.block(f"macro {node.name}({parameters})", node.body, "endmacro")
            case n.Scope():
                yield from self.block("generation", node.body, "endgeneration")
            case n.Break() | n.Continue():
                yield _tag(type(node).__name__.lower())
            case _:
                raise TemplateSyntaxError(f"GenAI's templates have no {type(node).__name__} tag.", node.lineno)

    def loop(self, node: n.For) -> Iterator[str]:
        """In Jinja, what one pass of a loop sets is gone in the next. The engine has to be told."""
        self._loops += 1
        stored = {x.name for part in node.body for x in part.find_all(n.Name) if x.ctx == "store"}
        target = self.target(node.target)
        saved = {name: f"{name}_outside_loop_{self._loops}" for name in sorted(stored - {*target.split(", ")})}
        test = f" if {self.operand(node.test)}" if node.test else ""
        yield from (_tag(f"set {copy} = {name}") for name, copy in saved.items())
        resets = [n.Assign(n.Name(name, "store"), n.Name(copy, "load")) for name, copy in saved.items()]
        opening = f"for {target} in {self.operand(node.iter)}{test}{' recursive' * node.recursive}"
        yield from self.block(opening, [*resets, *node.body])
        yield from self.block("else", node.else_, "endfor") if node.else_ else [_tag("endfor")]

    def target(self, node: n.Node) -> str:
        return ", ".join(map(self.expression, node.items)) if isinstance(node, n.Tuple) else self.expression(node)

    def operand(self, node: n.Node) -> str:
        whole = isinstance(node, n.Name | n.Const | n.Getattr | n.Getitem | n.List | n.Tuple | n.Dict)
        return self.expression(node) if whole else f"({self.expression(node)})"

    def expression(self, node: n.Node) -> str:
        text = self._expression(node)
        self._written += len(text)
        if self._written > 16 * MAX_BYTES:  # a respelling repeats its operand, so nested ones grow exponentially
            raise Refused(_TOO_LONG)
        return text

    def _expression(self, node: n.Node) -> str:
        match node:
            case n.TemplateData(data=text) | n.Const(value=str(text)):
                return _quote(text)
            case n.Const():
                return repr(node.value).lower()
            case n.Name():
                self.names.add(node.name)
                return node.name
            case n.NSRef():
                return f"{node.name}.{node.attr}"
            case n.List():
                return f"[{', '.join(map(self.expression, node.items))}]"
            case n.Tuple():
                return f"({', '.join(map(self.expression, node.items))}{',' * (len(node.items) == 1)})"
            case n.Dict():
                return f"{{ {', '.join(f'{self.operand(x.key)}: {self.operand(x.value)}' for x in node.items)} }}"
            case n.Getattr():
                return f"{self.operand(node.node)}.{node.attr}"
            case n.Getitem():
                return f"{self.operand(node.node)}[{self.expression(node.arg)}]"
            case n.Slice():
                parts = [node.start, node.stop, node.step] if node.step else [node.start, node.stop]
                return ":".join(self.expression(x) if x else "" for x in parts)
            case n.BinExpr():
                left = self.expression(node.left) if type(node.left) is type(node) else self.operand(node.left)
                return f"{left} {node.operator} {self.operand(node.right)}"
            case n.UnaryExpr():
                return f"{node.operator}{' ' * isinstance(node, n.Not)}{self.operand(node.node)}"
            case n.Concat():
                return " ~ ".join(map(self.operand, node.nodes))
            case n.CondExpr():
                otherwise = f" else {self.operand(node.expr2)}" if node.expr2 else ""
                return f"{self.operand(node.expr1)} if {self.operand(node.test)}{otherwise}"
            case n.Compare():
                pairs = list(map(self.comparison, [node.expr, *(x.expr for x in node.ops)], node.ops))
                return pairs[0] if len(pairs) == 1 else " and ".join(f"({pair})" for pair in pairs)
            case n.Call():
                return self.call(node)
            case n.Filter(node=n.Node() as value, name="replace", args=[n.Const(value=str(old)), new], kwargs=[]) if (
                old
            ):
                return f"({self.operand(value)}|default('')|string).split({_quote(old)})|join({self.expression(new)})"
            case n.Filter(node=n.Node() as value) | n.Test(node=value):
                prefix, plain = "|" if isinstance(node, n.Filter) else "is ", not (node.args or node.kwargs)
                if plain and prefix + node.name in _RESPELT:
                    return _RESPELT[prefix + node.name].format(x=self.operand(value))
                return f"{self.operand(value)}{' ' * (prefix != '|')}{prefix}{self.applied(node)}"
        raise TemplateSyntaxError(f"GenAI's templates have no {type(node).__name__} expression.", node.lineno)

    def comparison(self, left: n.Node, right: n.Operand) -> str:
        a, b = self.operand(left), self.operand(right.expr)
        if right.op in _COMPARISONS:
            return f"{a} {_COMPARISONS[right.op]} {b}"
        found = f"{a} in {b}"
        if not isinstance(right.expr, n.List | n.Tuple | n.Dict):  # the engine never finds a string in a string
            empty = "" if isinstance(left, n.Const) and left.value else f"({a} == '') or "
            found = f"({empty}({b}.split({a})|length) > 1) if ({b} is string) else ({found})"
        return found if right.op == "in" else f"not ({found})"

    def call(self, node: n.Call) -> str:
        if isinstance(method := node.node, n.Getattr):
            match method.attr, node.args, node.kwargs:
                case "replace", [n.Const(value=str(old)), new], [] if old:
                    return f"{self.operand(method.node)}.split({_quote(old)})|join({self.expression(new)})"
                case "split", [n.Const(value=str(mark)), n.Const(value=1)], []:
                    parts = f"{self.operand(method.node)}.split({_quote(mark)})"
                    return f"[{parts}[0], {parts}[1:]|join({_quote(mark)})] if (({parts}|length) > 1) else {parts}"
            if method.attr not in METHODS or (method.attr == "split" and len(node.args) != 1):
                self.lacking.add(f".{method.attr}()")
        return f"{self.operand(node.node)}({self.arguments(node, node.kwargs)})"

    def applied(self, node: n.Filter | n.Test) -> str:
        """A filter's or a test's name, with its arguments."""
        keywords = node.kwargs
        if node.name == "tojson":  # the engine takes only `indent`; false is the default of its other flags
            keywords = [x for x in keywords if x.key == "indent" or x.value != n.Const(False)]
            self.lacking.update(f"tojson({x.key})" for x in keywords if x.key != "indent")
        if node.name not in (FILTERS if isinstance(node, n.Filter) else TESTS):
            self.lacking.add(node.name)
        arguments = self.arguments(node, keywords)
        return f"{node.name}({arguments})" if arguments else node.name

    def arguments(self, node: n.Call | n.Filter | n.Test, keywords: Iterable[n.Keyword | n.Pair]) -> str:
        parts = [*map(self.expression, node.args), *(f"{x.key}={self.expression(x.value)}" for x in keywords)]
        starred = (("*", node.dyn_args), ("**", node.dyn_kwargs))
        return ", ".join(parts + [stars + self.operand(x) for stars, x in starred if x])
