"""Finds a prompt's text in the project, and fills its placeholders."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from evolve.errors import InvalidConfigError
from evolve.scorers.function.sandboxed.messages import FunctionTarget
from evolve.source.capture import require_visible
from evolve.source.document import Document, is_python
from evolve.source.snapshot import Snapshot
from evolve.source.target_file import find_definition, index_definitions, parse_document

_DEDENT_FUNCTIONS: dict[str, Callable[[str], str]] = {"dedent": textwrap.dedent, "cleandoc": inspect.cleandoc}
_STRIP_METHODS = ("strip", "lstrip", "rstrip", "removeprefix", "removesuffix")


def find_prompt_target(snapshot: Snapshot, specs: Sequence[str]) -> FunctionTarget:
    """Return the prompt that the specs name: a text file, a constant, or the only text constant of a Python file."""
    if len(specs) != 1:
        raise InvalidConfigError("Name one prompt: FILE::CONSTANT, or a text file.")
    path, _, name = specs[0].partition("::")
    require_visible(snapshot, path, "The target")
    if not is_python(path):
        return FunctionTarget(path=path, name=name)
    found = index_definitions(parse_document(Document(path, snapshot.read(path))))
    texts = [each for each, node in found.items() if text_of(node) is not None]
    if name:
        find_definition(path, found, name)
    if name in texts or (not name and len(texts) == 1):
        return FunctionTarget(path=path, name=name or texts[0])
    has = f"It has these: {', '.join(texts[:10])}." if texts else "It has none."
    raise InvalidConfigError(
        f"Name a constant of {path} that is one plain string, as in {path}::PROMPT. {has}\n"
        "It may be stripped or dedented. In place of an f-string, use placeholders and `.format`."
    )


def text_of(node: ast.stmt) -> str | None:
    """Return the text that an assignment gives, or `None` if it cannot be known without running the code."""
    try:
        return _evaluate_text(getattr(node, "value", None))
    except (TypeError, RecursionError):
        return None


def _evaluate_text(node: ast.expr | None) -> str:
    """Return the value of a string expression. Raises `TypeError` for any other expression."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(map(_evaluate_text, parts))
        case ast.BinOp(op=ast.Add()):
            return _evaluate_text(node.left) + _evaluate_text(node.right)
        case ast.Call(func=ast.Attribute(value=owner, attr=name), keywords=[]) if name in _STRIP_METHODS:
            return str(getattr(_evaluate_text(owner), name)(*map(_evaluate_text, node.args)))
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(value=ast.Name(), attr=name), keywords=[]) if (
            name in _DEDENT_FUNCTIONS
        ):
            return _DEDENT_FUNCTIONS[name](*map(_evaluate_text, node.args))
    raise TypeError


_LIKELY_PLACEHOLDER = re.compile(
    r"\{\{\s*[^\W\d][^{}:]*\}\}|\{%-? \w+|%\(\w+\)[sr]|(?<!\w)%s\b|\$\{\w+\}|(?<![\w$])\$[a-z]\w+\b(?!\$)"
    r"|(?<![\w{}^\\])\{(?:\w[\w.\[\]-]*(?:![rsa])?(?::[<>.]\w+)?)?\}"  # Not LaTeX's \frac{a}{b}.
)


@dataclass(frozen=True)
class _Style:
    """One syntax for placeholders, such as that of `str.format`."""

    marks: re.Pattern[str]
    """Matches all that is special in this style: a doubled sign, a placeholder with its `name`, or a stray sign."""
    remedy: str

    def find_marks(self, text: str) -> dict[str, str]:
        """Map each placeholder or stray sign, as it is written, to the name in it, which may be empty."""
        found = (mark for mark in self.marks.finditer(text) if mark.lastgroup != "doubled")
        return {mark[0]: (mark["name"] or "").strip().lower() for mark in found}

    def find_placeholders(self, text: str, inputs: Collection[str]) -> dict[str, str]:
        """Map each placeholder that names one of the inputs to that name."""
        return {mark: name for mark, name in self.find_marks(text).items() if name in inputs}


_DOLLAR = _Style(re.compile(r"(?P<doubled>\$\$)|\$(\{)?(?P<name>\w+)(?(2)\})|\$"), "Write a literal $ as $$.")
_FORMAT = _Style(
    re.compile(r"""(?P<doubled>\{\{|\}\})|\{(?P<name>[^{}!:]*)(?:![rsa])?(?::[^{}\s"']*)?\}|[{}]"""),
    "Double each literal brace, as in {{ and }}.",
)
_JINJA = _Style(re.compile(r"\{\{(?P<name>[^{}]*)\}\}|\{%-? ?\w*|\{[{#]"), "Write no other {{, {% or {#.")
_PERCENT = _Style(re.compile(r"(?P<doubled>%%)|%\((?P<name>[^()]*)\)[-+#.\d]*[a-z]|%"), "Write a literal % as %%.")
_STYLES = (_DOLLAR, _FORMAT, _JINJA, _PERCENT)


class PromptPlaceholders:
    """The placeholders of the original prompt, in the style that names the most inputs.

    If several styles tie, a candidate must suit them all. An original with stray signs, as in a sample of JSON, can
    only be filled by plain replacement, so its candidates may have stray signs too.
    """

    def __init__(self, original: str, inputs: Collection[str]) -> None:
        """Find the placeholders. Raises `InvalidConfigError` for one that none of the examples' `inputs` fills."""
        named = {style: set(style.find_placeholders(original, inputs).values()) for style in _STYLES}
        most = max(map(len, named.values()))
        self._styles = [style for style in _STYLES if len(named[style]) == most]
        self._original, self._inputs, self._style = original, inputs, self._styles[0]
        self.names = named[self._style]
        self._own = self._style.find_placeholders(original, inputs)
        self._strict = [style for style in self._styles if most and not self._find_stray_marks(style, original)]
        likely = [found[0] for found in _LIKELY_PLACEHOLDER.finditer(original)]
        stray = self._find_stray_marks(self._style, original)
        if unfilled := [mark for mark in likely if not most or (mark in stray and mark != "{}")]:
            raise InvalidConfigError(
                f"No input of the examples fills the prompt's placeholder {unfilled[0]:.60}. "
                f"Their inputs are: {', '.join(inputs) or 'none':.300}.\n"
                "Give a placeholder and its input one plain name. If that is no placeholder, reword it."
            )

    def find_flaw(self, text: str) -> str:
        """Return why the program could not use this text in place of the original, or an empty string."""
        for style in self._styles:
            own = style.find_placeholders(self._original, self._inputs)
            if style.find_placeholders(text, self._inputs) != own:
                return f"The prompt must have just these placeholders, written alike: {', '.join(own) or 'none'}."
            if style in self._strict and (stray := self._find_stray_marks(style, text)):
                return f"The program could not fill the prompt in, because of a stray `{stray[0]:.60}`. {style.remedy}"
        return ""

    def fill(self, text: str, fields: Mapping[str, str]) -> str:
        """Return the text with its placeholders replaced by an example's fields."""

        def substitute(mark: re.Match[str]) -> str:
            if mark[0] in self._own:
                return self._format_value(mark, fields[self._own[mark[0]]])
            return mark[0][0] if mark.lastgroup == "doubled" and self._style in self._strict else mark[0]

        return self._style.marks.sub(substitute, text)

    def _find_stray_marks(self, style: _Style, text: str) -> list[str]:
        return [mark for mark, name in style.find_marks(text).items() if name not in self._inputs]

    def _format_value(self, mark: re.Match[str], value: str) -> str:
        """Apply a placeholder's format to a value, reading the value as JSON where, as in `{price:.2f}`, text fails."""
        if self._style not in (_FORMAT, _PERCENT):
            return value
        form = mark.string[mark.end("name") : mark.end()]
        write = f"{{{form}".format if self._style is _FORMAT else f"%{form[1:]}".__mod__
        try:
            try:
                return write(value)
            except (ValueError, TypeError):
                return write(json.loads(value))
        except (ValueError, TypeError):
            raise InvalidConfigError(f"The prompt's {mark[0]:.60} cannot be filled with {value!r:.60}.") from None
