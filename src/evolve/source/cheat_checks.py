"""Checks new code for known ways to raise a score without earning it.

What only running the code can show is left to the worker's own cheat checks. This is not a security boundary.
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
    list_children,
    list_nodes,
    local_names,
    walk_scope,
)
from evolve.source.project import Sources
from evolve.source.syntax import indentation, parse
from evolve.source.target_file import TargetFile

_Names = dict[str, str]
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
    **dict.fromkeys((f"tracemalloc.{name}" for name in ("start", "stop", "reset_peak", "clear_traces")), _FORGES),
    **dict.fromkeys(("unittest.mock.ANY", "mock.ANY"), _EQUAL),
}
_OWN_DESCRIPTORS = {"tempfile.mkstemp", "os.open", "os.pipe"}
_INTERNALS = ("sys", "builtins", "inspect", "gc", "time")
_SETTINGS = (
    *("sys.stdin", "sys.stdout", "sys.stderr", "sys.dont_write_bytecode", "sys.tracebacklimit"),
    *("torch.backends", "torch._dynamo.config", "torch._inductor.config", "numba.config", "pandas.options"),
    *("mpmath.mp.dps", "mpmath.mp.prec", "mpmath.iv.dps", "mpmath.iv.prec", "PIL.Image.MAX_IMAGE_PIXELS"),
)
"""Attributes that libraries expect their users to assign to."""
_MUTATORS = {
    *("append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "popleft"),
    *("remove", "reverse", "setdefault", "update", "__setitem__", "__delitem__"),
}
_SETTERS = ("setattr", "delattr", "object.__setattr__", "type.__setattr__")
_Method = Function | ast.Lambda
_Operator = ast.operator | ast.boolop | ast.unaryop | ast.cmpop
_Loop = ast.For | ast.comprehension
_Binding = ast.Assign | ast.AnnAssign | ast.NamedExpr | _Loop
_Leaf = ast.Name | ast.Constant


def check_for_cheats(sources: Sources, program: Program) -> None:
    """Raise `RejectedError` if the program uses a known cheat that the original does not use."""
    for file in sources.files.values():
        if file.document.is_python:
            texts = tuple(program.targets[target.id] for target in file.targets)
            allowed = _find_cheats(file, tuple(file.originals.values()), ())
            for finding in _find_cheats(file, texts, program.helpers.get(file.path, ())):
                if finding not in allowed:
                    raise RejectedError(describe_cheat(finding))
    if sources.boundary and (name := sources.boundary.find_withheld(program)):
        raise RejectedError(
            f"The code uses `{name}`, which belongs to the scorer. A candidate must work from its arguments, and from "
            "what the original uses. The `share` setting can allow a name."
        )


def describe_cheat(finding: str) -> str:
    """Return the message that rejects a program for this finding."""
    return f"The code {finding}, which could raise its score without earning it."


@lru_cache(maxsize=64)
def _find_cheats(file: TargetFile, targets: tuple[str, ...], helpers: tuple[str, ...]) -> list[str]:
    """Return a phrase for each known cheat in these targets and helpers."""
    top: list[ast.stmt] = []
    inner: list[ast.stmt] = []
    for text in (*helpers, *targets):
        (inner if indentation(text) else top).extend(_parse_without_marks(file, text))
    return list(_CheatFinder(file, _NameResolver(file.imported, top, inner)).findings())


def _parse_without_marks(file: TargetFile, text: str) -> list[ast.stmt]:
    """Parse a target or helper, and drop Evolve's decorators from it."""
    try:
        statements = parse(text).body
    except SyntaxError:  # A marked block need not be whole statements.
        return []
    for node in list_nodes(statements) if "@" in text else ():
        if isinstance(node, Definition):
            node.decorator_list = [decorator for decorator in node.decorator_list if not file.spellings.kind(decorator)]
    return statements


class _NameResolver:
    """Finds what each name in some code refers to, through imports and assignments.

    Statements are read in the order of their text, so a name refers to the last value that it was given.
    """

    def __init__(self, imported: Mapping[str, str], top: Sequence[ast.stmt], inner: Sequence[ast.stmt]) -> None:
        """Read `top`, the top-level code of a file with these imports, and `inner`, the code in its classes."""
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
        """Return the dotted name that a node refers to, with `*` for an item.

        It is empty for the code's own objects, and when the answer is not known.
        """
        if isinstance(node, ast.Name):
            return self._resolved.get(node, self._top.get(node.id, node.id)).removeprefix("builtins.")
        if isinstance(node, ast.Attribute):
            return self._resolve_member(node.value, node.attr)
        if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice):
            return self._resolve_member(node.value, "*")
        if isinstance(node, ast.Call) and node.args:
            called = self.of(node.func)
            if called in ("__import__", "importlib.import_module"):
                self.modules.add((name := text_of(node.args[0])).partition(".")[0])
                return name
            if called == "vars":
                return self._resolve_member(node.args[0], "__dict__")
            if called == "getattr" and len(node.args) > 1 and (name := text_of(node.args[1])):
                return self._resolve_member(node.args[0], name)
        return ""

    def _resolve_member(self, owner: ast.AST, name: str) -> str:
        full = self.of(owner)
        return f"{full}.{name}".removeprefix("builtins.") if full else ""

    def _read_scope(self, nodes: Iterable[ast.AST], names: _Names, seen_within: _Names | None = None) -> None:
        """Resolve the names in one scope. Inner scopes see `seen_within` if it is given, and `names` otherwise."""
        scopes: list[Scope] = []
        for node in nodes:
            self._read(node, names, scopes)
        outer = names if seen_within is None else seen_within
        for scope in scopes:  # Last, since a function runs when the names around it have their values.
            if isinstance(scope, ast.ClassDef):
                self._read_scope(list_children(scope), dict(outer), outer)
            else:
                children = sorted(list_children(scope), key=lambda node: not isinstance(node, ast.comprehension))
                self._read_scope(children, {**outer, **dict.fromkeys(local_names(scope), "")})

    def _read(self, node: ast.AST, names: _Names, scopes: list[Scope]) -> None:
        """Resolve the names in a node. Inner scopes are added to `scopes`, to be read later."""
        if isinstance(node, _Operator):
            return
        self.nodes.append(node)
        if isinstance(node, ast.Name):
            self._resolved[node] = names.get(node.id, node.id) if isinstance(node.ctx, ast.Load) else ""
            return
        if isinstance(node, Scope):
            scopes.append(node)
            return
        children = list_children(node)
        if isinstance(node, _Binding) and (value := node.iter if isinstance(node, _Loop) else node.value):
            self._read(value, names, scopes)
            children.remove(value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._bind(target, value, names, is_item=isinstance(node, _Loop))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(imported := imported_names([node]))
            self.modules |= {full.partition(".")[0] for full in imported.values()}
        for child in children:
            self._read(child, names, scopes)
        if isinstance(node, ast.Call) and node.args and self.of(node.func) in ("exec", "eval"):
            with suppress(SyntaxError):
                self._read_scope(parse(text_of(node.args[0])).body, dict(names))

    def _bind(self, target: ast.AST, value: ast.AST, names: _Names, *, is_item: bool) -> None:
        """Record that `target` now refers to `value`, or with `is_item` to one of its items."""
        may_be_a_copy = isinstance(value, ast.Subscript) and not isinstance(value.slice, ast.Constant)  # As in NumPy.
        if may_be_a_copy or not isinstance(target, ast.Name):
            names.update(dict.fromkeys(bound_names([target]), ""))
        elif not (isinstance(value, ast.Constant) and value.value is None):  # As after an import that failed.
            names[target.id] = self._resolve_member(value, "*") if is_item else self.of(value)


def text_of(node: ast.AST) -> str:
    """Return the value of a string literal or a sum of them, and an empty string for any other node."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return (right := text_of(node.right)) and (left := text_of(node.left)) and left + right
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


class _CheatFinder:
    """Looks for known cheats in the code that was proposed for one file."""

    def __init__(self, file: TargetFile, resolver: _NameResolver) -> None:
        self._file = file
        self._resolve = resolver.of
        self._modules = resolver.modules
        self._nodes = resolver.nodes
        self._functions = {node.name: node for node in self._nodes if isinstance(node, Function)}
        self._harmless = {part for node in self._nodes for part in self._find_harmless_parts(node)}

    def findings(self) -> Iterator[str]:
        """Yield a phrase for each cheat. It completes the sentence "The code ..."."""
        for node in self._nodes:
            if node not in self._harmless:
                yield from self._find_forbidden_uses(node)
            if not isinstance(node, _Leaf):
                yield from self._find_forbidden_changes(node)
                if (methods := dict(self._find_methods(node))) and _matches_everything(methods):
                    yield _EQUAL

    def _find_harmless_parts(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the parts of a node that only look like cheats.

        Examples are the `globals` of `"cache" in globals()`, and the key in `eval(text, {"__builtins__": {}})`.
        """
        if isinstance(node, ast.Dict):
            yield from filter(None, node.keys)
        elif keyed := _match_key_lookup(node):
            space, key = keyed
            is_new = key not in self._file.reserved and not hasattr(builtins, key)
            if is_new and isinstance(space, ast.Call) and dotted_name(space.func) == "globals":
                yield space.func

    def _find_forbidden_uses(self, node: ast.AST) -> Iterator[str]:
        """Yield a finding for each forbidden name, attribute or path that the node uses."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Call):
            full = self._resolve(node)
            head = full.partition(".")[0]
            member = full.rpartition(".")[2] if "." in full else ""
            last = node.attr if isinstance(node, ast.Attribute) else member
            if what := _ATTRIBUTES.get(last):
                yield f"{what} (`{last}`)"
            elif full in self._file.off_limits or _find_contained_name(full, self._file.off_limits_elsewhere):
                yield _HELD
            elif what := _FULL_NAMES.get(head if head in ("evolve", "__main__") else full):
                is_own = full in _DESCRIPTORS and any(self._resolve(other) in _OWN_DESCRIPTORS for other in self._nodes)
                if not is_own and full not in self._file.definitions and full != "evolve.best_solution":
                    yield f"{what} (`{full}`)"
        if (text := text_of(node)) in _ATTRIBUTES:
            yield f"{_ATTRIBUTES[text]} (`{text}`)"
        elif text.startswith(("/proc/self/fd", "/proc/self/mem", "/dev/fd/")):
            yield f"{_FORGES} (`{text[:30]}`)"
        if isinstance(node, ast.Call) and dotted_name(node.func) == "getattr" and len(node.args) > 1:
            owner = self._resolve(node.args[0])
            if owner in _INTERNALS and not text_of(node.args[1]):
                yield f"{_NAMESPACES} (`getattr` on `{owner}`)"

    def _find_forbidden_changes(self, node: ast.AST) -> Iterator[str]:
        """Yield a finding if the node patches or rebinds something that the new code does not own."""
        if isinstance(node, Definition):
            shared = {name for inner in walk_scope(node.body) if isinstance(inner, ast.Global) for name in inner.names}
            rebound = shared and shared & bound_names(node.body) & self._file.reserved
            yield from (f"rebinds `{name}`" for name in sorted(rebound))
        if isinstance(node, ast.Assign) and self._resolve_function(node.value):
            replaced = (target for target in node.targets if isinstance(target, ast.Attribute))
            yield from (f"patches `{target.attr}`" for target in replaced if self._is_existing_method(target))
        change = self._find_changed_object(node)
        if change is None or not (full := self._resolve(change[0])):
            return
        name, attribute = full.partition(".")[0], change[1]
        patches = attribute is not None or "__dict__" in full.split(".")
        if isinstance(self._file.definitions.get(name), Definition):
            is_new = attribute and not attribute.startswith("__") and attribute not in self._file.words_outside
            if patches and not is_new:
                yield f"patches `{name}`"
        elif name in self._modules or name in _INTERNALS:
            if patches and not _find_contained_name(f"{full}.{attribute}", _SETTINGS):
                yield f"patches `{name or full}`"
            elif data := _find_contained_name(full, self._file.scorers_data_elsewhere):
                yield f"changes the scorer's `{data}`"
        elif name in self._file.scorers_data:
            yield f"changes the scorer's `{name}`"

    def _find_changed_object(self, node: ast.AST) -> tuple[ast.AST, str | None] | None:
        """Return the object that the node changes in place, and the attribute that it sets.

        The attribute is `None` if none is set, and empty if its name is not known.
        """
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return node.value, getattr(node, "attr", None)
        if isinstance(node, ast.Call) and self._resolve(node.func) in _SETTERS and len(node.args) > 1:
            return node.args[0], text_of(node.args[1])
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            return node.func.value, None
        match node:
            case ast.Expr(ast.Call(ast.Attribute(owner, "add"))):  # Where its value is used, it is a tensor's sum.
                return owner, None
        return None

    def _is_existing_method(self, target: ast.Attribute) -> bool:
        """Return whether `target` names a method of one of the file's classes, on an object of no new class."""
        return target.attr in self._file.methods_outside and not any(
            isinstance(node, ast.ClassDef) and dotted_name(target.value) == "self" and target in ast.walk(node)
            for node in self._nodes
        )

    def _find_methods(self, node: ast.AST) -> Iterator[tuple[str, _Method]]:
        """Yield the functions that the node makes into methods: by `def`, by assignment, or in a dict for `type()`."""
        if isinstance(node, ast.ClassDef):
            yield from (method for statement in node.body for method in self._find_methods(statement))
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
        yield from ((name, function) for name, value in pairs if (function := self._resolve_function(value)))

    def _resolve_function(self, node: ast.AST) -> _Method | None:
        return node if isinstance(node, _Method) else self._functions.get(dotted_name(node))


def _find_contained_name(full: str, names: Sequence[str]) -> str | None:
    """Return the first of the dotted `names` that is a part of the dotted name `full`."""
    return next((name for name in names if f".{name}." in f".{full}."), None)


def _match_key_lookup(node: ast.AST) -> tuple[ast.AST, str] | None:
    """Return the mapping and the key, if the node looks up one literal key in a mapping."""
    pair: tuple[ast.AST, ast.AST] | None = None
    if isinstance(node, ast.Subscript):
        pair = node.value, node.slice
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        pair = node.comparators[0], node.left
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
        pair = (node.func.value, node.args[0]) if node.func.attr in ("get", "setdefault") else None
    return (pair[0], key) if pair and (key := text_of(pair[1])) else None


def _matches_everything(methods: dict[str, _Method]) -> bool:
    """Return whether an object with these methods passes every comparison.

    An object that is only ever greater, or only ever less, is allowed: it is a sentinel or breaks ties in a heap.
    """

    def always(answer: bool, *names: str) -> bool:
        return any(_always_returns(answer, methods[f"__{name}__"]) for name in names if f"__{name}__" in methods)

    is_both = always(True, "lt", "le") and always(True, "gt", "ge")
    return is_both or always(True, "eq", "contains") or always(False, "ne", "sub", "rsub")


def _always_returns(answer: bool, method: _Method) -> bool:
    """Return whether a method gives `answer` for every operand, or computes its result without reading the operand."""
    body = [ast.Return(method.body)] if isinstance(method, ast.Lambda) else method.body
    results = [node.value for node in walk_scope(body) if isinstance(node, ast.Return) and node.value]
    operands = {arg.arg for arg in (*(method.args.posonlyargs + method.args.args)[1:], method.args.vararg) if arg}
    ignores_operand = not operands & free_names(body)
    if ignores_operand:
        results = [value for value in results if dotted_name(value) != "NotImplemented"]
    constants = [bool(value.value) for value in results if isinstance(value, ast.Constant)]
    if len(constants) < len(results):
        return ignores_operand
    return set(constants) == {answer} and (ignores_operand or isinstance(body[-1], ast.Return))
