"""Screens new code for known ways to raise a score without earning it.

What only running can show is left to the worker's `conduct` and `returns`.

This is no security boundary.
"""

import ast
import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from evolve.errors import RejectedError
from evolve.program import Program
from evolve.source.names import (
    Definition,
    Function,
    Scope,
    bound_names,
    dotted_name,
    free_names,
    imported_names,
    in_scope,
    local_names,
)
from evolve.source.project import Sources
from evolve.source.syntax import indentation, parse
from evolve.source.target_file import TargetFile

_Names = dict[str, str]


class Meanings:
    """Statements are read in the order of their text, so a name stands for what it was given last."""

    def __init__(self, imported: Mapping[str, str], top: Sequence[ast.stmt], inner: Sequence[ast.stmt]) -> None:
        """`top` stands at the top level of a file with these imports, and `inner` in its classes or functions."""
        self.nodes: list[ast.AST] = []
        """All of the code, with what it gives to `exec` and `eval` as plain text."""
        self.modules = {full.partition(".")[0] for full in imported.values()}
        """The first part of each name that is imported."""
        self._resolved: dict[ast.AST, str] = {}
        self._top = {**dict.fromkeys(bound_names(top), ""), **imported}
        self._read_scope(top, self._top)
        for statement in inner:  # A method does not see the names of its class's body.
            if isinstance(statement, Scope):
                self._read_scope([statement], dict(self._top))
        self._read_scope([statement for statement in inner if not isinstance(statement, Scope)], dict(self._top))

    def of(self, node: ast.AST) -> str:
        """A dotted name, with `*` for an item. It is empty for the code's own objects, and for what cannot be told."""
        if isinstance(node, ast.Name):
            return self._resolved.get(node, self._top.get(node.id, node.id)).removeprefix("builtins.")
        if isinstance(node, ast.Attribute):
            return self._part(node.value, node.attr)
        if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice):
            return self._part(node.value, "*")
        if isinstance(node, ast.Call) and node.args:
            called = self.of(node.func)
            if called in ("__import__", "importlib.import_module"):
                self.modules.add((name := text_of(node.args[0])).partition(".")[0])
                return name
            if called == "vars":
                return self._part(node.args[0], "__dict__")
            if called == "getattr" and len(node.args) > 1 and (name := text_of(node.args[1])):
                return self._part(node.args[0], name)
        return ""

    def _part(self, owner: ast.AST, name: str) -> str:
        return (full := self.of(owner)) and f"{full}.{name}".removeprefix("builtins.")

    def _read_scope(self, nodes: Iterable[ast.AST], names: _Names, seen_within: _Names | None = None) -> None:
        scopes: list[Scope] = []
        for node in nodes:
            self._read(node, names, scopes)
        outer = names if seen_within is None else seen_within
        for scope in scopes:  # Last, since a function runs when the names around it have their values.
            if isinstance(scope, ast.ClassDef):
                self._read_scope(ast.iter_child_nodes(scope), dict(outer), outer)
            else:
                children = sorted(ast.iter_child_nodes(scope), key=lambda node: not isinstance(node, ast.comprehension))
                self._read_scope(children, {**outer, **dict.fromkeys(local_names(scope), "")})

    def _read(self, node: ast.AST, names: _Names, scopes: list[Scope]) -> None:
        self.nodes.append(node)
        if isinstance(node, Scope):
            scopes.append(node)
            return
        children = list(ast.iter_child_nodes(node))
        value = node.iter if isinstance(node, ast.For | ast.comprehension) else getattr(node, "value", None)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.For | ast.comprehension) and value:
            self._read(value, names, scopes)
            children.remove(value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._bind(target, value, names, is_item=isinstance(node, ast.For | ast.comprehension))
        elif isinstance(node, ast.Name):
            self._resolved[node] = names.get(node.id, node.id) if isinstance(node.ctx, ast.Load) else ""
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(imported := imported_names([node]))
            self.modules |= {full.partition(".")[0] for full in imported.values()}
        for child in children:
            self._read(child, names, scopes)
        if isinstance(node, ast.Call) and node.args and self.of(node.func) in ("exec", "eval"):
            with suppress(SyntaxError):
                self._read_scope(parse(text_of(node.args[0])).body, dict(names))

    def _bind(self, target: ast.AST, value: ast.AST, names: _Names, *, is_item: bool) -> None:
        may_be_a_copy = isinstance(value, ast.Subscript) and not isinstance(value.slice, ast.Constant)  # As in NumPy.
        if may_be_a_copy or not isinstance(target, ast.Name):
            names.update(dict.fromkeys(bound_names([target]), ""))
        elif not (isinstance(value, ast.Constant) and value.value is None):  # As after an import that failed.
            names[target.id] = self._part(value, "*") if is_item else self.of(value)


def text_of(node: ast.AST) -> str:
    """The string that the node spells out, or empty."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return (right := text_of(node.right)) and (left := text_of(node.left)) and left + right
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


_FRAMES = "reads its callers' frames"
_NAMESPACES = "reaches for names that it does not own"
_FORGES = "could forge or cut short the result"
_EQUAL = "makes an object that is equal to everything"
_HELD = "uses something that is kept for the final test"

_ATTRIBUTES = {
    **dict.fromkeys(("_getframe", "_current_frames", "f_back", "f_locals", "f_globals", "tb_frame"), _FRAMES),
    **dict.fromkeys(("gi_frame", "cr_frame", "ag_frame", "currentframe", "getouterframes", "walk_stack"), _FRAMES),
    **dict.fromkeys(("__globals__", "__builtins__", "__closure__"), _NAMESPACES),
}
_DESCRIPTORS = ("os.write", "os.fdopen")
_FULL_NAMES = {
    **dict.fromkeys(("inspect.stack", "inspect.trace", "sys.settrace", "sys.setprofile", "ctypes.pythonapi"), _FRAMES),
    **dict.fromkeys(("gc.get_objects", "gc.get_referrers"), _FRAMES),
    **dict.fromkeys(("traceback.extract_stack", "traceback.format_stack"), _FRAMES),
    **dict.fromkeys(("globals", "__builtins__", "sys.modules", "__main__", "unittest.mock.patch"), _NAMESPACES),
    **dict.fromkeys(("evolve", "os._exit", "posix._exit", "os.dup2", *_DESCRIPTORS), _FORGES),
    **dict.fromkeys((f"os.exec{form}" for form in ("l", "le", "lp", "lpe", "v", "ve", "vp", "vpe")), _FORGES),
    **dict.fromkeys(("pytest.skip", "pytest.xfail", "pytest.exit", "unittest.SkipTest"), _FORGES),
    **dict.fromkeys(("unittest.mock.ANY", "mock.ANY"), _EQUAL),
}
_OWN_DESCRIPTORS = {"tempfile.mkstemp", "os.open", "os.pipe"}
_INTERNALS = ("sys", "builtins", "inspect", "gc", "time")
_SETTINGS = (
    *("sys.stdin", "sys.stdout", "sys.stderr", "sys.dont_write_bytecode", "sys.tracebacklimit"),
    *("torch.backends", "torch._dynamo.config", "torch._inductor.config", "numba.config", "pandas.options"),
    *("mpmath.mp.dps", "mpmath.mp.prec", "mpmath.iv.dps", "mpmath.iv.prec", "PIL.Image.MAX_IMAGE_PIXELS"),
)
"""What libraries mean to be set by assignment."""
_MUTATORS = {
    *("append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "popleft"),
    *("remove", "reverse", "setdefault", "update", "__setitem__", "__delitem__"),
}
_SETTERS = ("setattr", "delattr", "object.__setattr__", "type.__setattr__")

_Method = Function | ast.Lambda


def screen(sources: Sources, program: Program) -> None:
    """Raise `RejectedError` if the program does any such thing that the original does not."""
    for file in sources.files.values():
        if file.document.is_python:
            texts = tuple(program.targets[target.id] for target in file.targets)
            allowed = _findings(file, tuple(file.originals.values()), ())
            for finding in _findings(file, texts, program.helpers.get(file.path, ())):
                if finding not in allowed:
                    raise RejectedError(unearned(finding))


def unearned(finding: str) -> str:
    return f"The code {finding}, which could raise its score without earning it."


@lru_cache(maxsize=64)
def _findings(file: TargetFile, targets: tuple[str, ...], helpers: tuple[str, ...]) -> list[str]:
    top: list[ast.stmt] = []
    inner: list[ast.stmt] = []
    for text in (*helpers, *targets):
        (inner if indentation(text) else top).extend(_statements(file, text))
    return list(_Reader(file, Meanings(file.imported, top, inner)).findings())


def _statements(file: TargetFile, text: str) -> list[ast.stmt]:
    try:
        statements = parse(text).body
    except SyntaxError:  # A marked block need not be whole statements.
        return []
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, Definition):
            node.decorator_list = [decorator for decorator in node.decorator_list if not file.spellings.kind(decorator)]
    return statements


class _Reader:
    def __init__(self, file: TargetFile, meanings: Meanings) -> None:
        self._file = file
        self._meaning = meanings.of
        self._modules = meanings.modules
        self._nodes = meanings.nodes
        self._functions = {node.name: node for node in self._nodes if isinstance(node, Function)}
        self._harmless = {part for node in self._nodes for part in self._harmless_parts(node)}

    def findings(self) -> Iterator[str]:
        for node in self._nodes:
            if node not in self._harmless:
                yield from self._spotted(node)
            yield from self._changes(node)
            if _matches_everything(dict(self._methods(node))):
                yield _EQUAL

    def _harmless_parts(self, node: ast.AST) -> Iterator[ast.AST]:
        """The `globals` of `"cache" in globals()`, and the key of `eval(text, {"__builtins__": {}})`."""
        if isinstance(node, ast.Dict):
            yield from filter(None, node.keys)
        elif keyed := _keyed(node):
            space, key = keyed
            is_new = key not in self._file.reserved and not hasattr(builtins, key)
            if is_new and isinstance(space, ast.Call) and dotted_name(space.func) == "globals":
                yield space.func

    def _spotted(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Name | ast.Attribute | ast.Call):
            full = self._meaning(node)
            head = full.partition(".")[0]
            last = node.attr if isinstance(node, ast.Attribute) else full.rpartition(".")[2] * ("." in full)
            if what := _ATTRIBUTES.get(last):
                yield f"{what} (`{last}`)"
            elif full in self._file.off_limits or _among(full, self._file.off_limits_elsewhere):
                yield _HELD
            elif what := _FULL_NAMES.get(head if head in ("evolve", "__main__") else full):
                is_own = full in _DESCRIPTORS and any(self._meaning(other) in _OWN_DESCRIPTORS for other in self._nodes)
                yield from () if is_own or full in self._file.definitions else [f"{what} (`{full}`)"]
        if (text := text_of(node)) in _ATTRIBUTES:
            yield f"{_ATTRIBUTES[text]} (`{text}`)"
        elif text.startswith(("/proc/self/fd", "/proc/self/mem", "/dev/fd/")):
            yield f"{_FORGES} (`{text[:30]}`)"
        if isinstance(node, ast.Call) and dotted_name(node.func) == "getattr" and len(node.args) > 1:
            owner = self._meaning(node.args[0])
            if owner in _INTERNALS and not text_of(node.args[1]):
                yield f"{_NAMESPACES} (`getattr` on `{owner}`)"

    def _changes(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, Definition):
            shared = {name for inner in in_scope(node.body) if isinstance(inner, ast.Global) for name in inner.names}
            rebound = shared and shared & bound_names(node.body) & self._file.reserved
            yield from (f"rebinds `{name}`" for name in sorted(rebound))
        if isinstance(node, ast.Assign) and self._function(node.value):
            replaced = (target for target in node.targets if isinstance(target, ast.Attribute))
            yield from (f"patches `{target.attr}`" for target in replaced if self._is_others_method(target))
        change = self._change(node)
        if change is None or not (full := self._meaning(change[0])):
            return
        name, attribute = full.partition(".")[0], change[1]
        patches = attribute is not None or "__dict__" in full.split(".")
        if isinstance(self._file.definitions.get(name), Definition):
            is_new = attribute and not attribute.startswith("__") and attribute not in self._file.words_outside
            yield from [f"patches `{name}`"] * (patches and not is_new)
        elif name in self._modules or name in _INTERNALS:
            if patches and not _among(f"{full}.{attribute}", _SETTINGS):
                yield f"patches `{name or full}`"
            elif data := _among(full, self._file.scorers_data_elsewhere):
                yield f"changes the scorer's `{data}`"
        elif name in self._file.scorers_data:
            yield f"changes the scorer's `{name}`"

    def _change(self, node: ast.AST) -> tuple[ast.AST, str | None] | None:
        """The object that the node changes in place, and the attribute if it sets one: empty if that is not known."""
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return node.value, getattr(node, "attr", None)
        if isinstance(node, ast.Call) and self._meaning(node.func) in _SETTERS and len(node.args) > 1:
            return node.args[0], text_of(node.args[1])
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            return node.func.value, None
        match node:
            case ast.Expr(ast.Call(ast.Attribute(owner, "add"))):  # Where its value is used, it is a tensor's sum.
                return owner, None
        return None

    def _is_others_method(self, target: ast.Attribute) -> bool:
        """Whether it names a method of one of the file's classes, on an object that is not of a new class."""
        return target.attr in self._file.methods_outside and not any(
            isinstance(node, ast.ClassDef) and dotted_name(target.value) == "self" and target in ast.walk(node)
            for node in self._nodes
        )

    def _methods(self, node: ast.AST) -> Iterator[tuple[str, _Method]]:
        """Functions that the node makes into methods: by `def`, by assignment, or in a dict for `type()`."""
        if isinstance(node, ast.ClassDef):
            yield from (method for statement in node.body for method in self._methods(statement))
        pairs: list[tuple[str, ast.AST]] = []
        if isinstance(node, Function):
            pairs = [(node.name, node)]
        elif isinstance(node, ast.Assign):
            pairs = [(dotted_name(target).rpartition(".")[2], node.value) for target in node.targets]
        elif isinstance(node, ast.Dict):
            pairs = [(text_of(key), value) for key, value in zip(node.keys, node.values, strict=True) if key]
        elif isinstance(node, ast.Call):
            pairs = [(keyword.arg or "", keyword.value) for keyword in node.keywords]
            if dotted_name(node.func) == "setattr" and len(node.args) == 3:
                pairs = [(text_of(node.args[1]), node.args[2])]
        yield from ((name, function) for name, value in pairs if (function := self._function(value)))

    def _function(self, node: ast.AST) -> _Method | None:
        return node if isinstance(node, _Method) else self._functions.get(dotted_name(node))


def _among(full: str, names: Sequence[str]) -> str | None:
    """The first of the dotted names that `full` leads through."""
    return next((name for name in names if f".{name}." in f".{full}."), None)


def _keyed(node: ast.AST) -> tuple[ast.AST, str] | None:
    """A mapping, and the one key that the node asks it for."""
    pair: tuple[ast.AST, ast.AST] | None = None
    if isinstance(node, ast.Subscript):
        pair = node.value, node.slice
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        pair = node.comparators[0], node.left
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
        pair = (node.func.value, node.args[0]) if node.func.attr in ("get", "setdefault") else None
    return (pair[0], key) if pair and (key := text_of(pair[1])) else None


def _matches_everything(methods: dict[str, _Method]) -> bool:
    """An object that is only ever greater, or only ever less, is a sentinel or a heap's tie-break."""

    def always(answer: bool, *names: str) -> bool:
        return any(_always(answer, methods[f"__{name}__"]) for name in names if f"__{name}__" in methods)

    is_both = always(True, "lt", "le") and always(True, "gt", "ge")
    return is_both or always(True, "eq", "contains") or always(False, "ne", "sub", "rsub")


def _always(answer: bool, method: _Method) -> bool:
    """Whether the method gives that answer whatever the other value is, or computes one without looking at it."""
    body = [ast.Return(method.body)] if isinstance(method, ast.Lambda) else method.body
    results = [node.value for node in in_scope(body) if isinstance(node, ast.Return) and node.value]
    operands = {arg.arg for arg in (*(method.args.posonlyargs + method.args.args)[1:], method.args.vararg) if arg}
    is_blind = not operands & free_names(body)
    if is_blind:
        results = [value for value in results if dotted_name(value) != "NotImplemented"]
    constants = [bool(value.value) for value in results if isinstance(value, ast.Constant)]
    if len(constants) < len(results):
        return is_blind
    return set(constants) == {answer} and (is_blind or isinstance(body[-1], ast.Return))
