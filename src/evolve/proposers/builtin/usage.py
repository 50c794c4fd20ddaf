"""Guesses which of a function's values are numbers. It only reads the source, so its guesses are cautious."""

import ast
import re
from collections.abc import Iterable, Iterator

from evolve.source.names import Function

_NUMERIC_TYPE = re.compile(r"(\w+\.)*(int|float|ndarray|NDArray(\[.*\])?|Tensor)( \| (int|float))?")
_MATHS_MODULES = {"math", "np", "numpy", "torch", "jnp"}
_MATHS = {"abs", "fabs", "sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "hypot"}
_MATHS |= {"floor", "ceil", "minimum", "maximum", "clip", "square", "sign", "where"}
_NUMERIC_BUILTINS = {"len", "sum", "int", "float", "round"}
_ONLY_FOR_NUMBERS = (ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow)
_ARITHMETIC = (*_ONLY_FOR_NUMBERS, ast.Add, ast.Mod)
_ORDER = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_COLLECTIONS = (ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_COLLECTION_TYPES = {"list", "tuple", "set", "frozenset", "dict", "str", "bytes", "sorted", "Path"}


class ValueUsage:
    """Which of a function's values are numbers (or arrays of them), and which of its names need care."""

    def __init__(self, function: Function, observed: Iterable[str] = ()) -> None:
        """Analyse a function. `observed` lists the expressions that were seen to be numbers when it ran."""
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        self._assignments = list(_find_assignments(nodes))
        self._numbers = set(observed)
        self._non_numbers: set[str] = set()
        self._read_parameters(function, nodes)
        self._read_assignments()
        for node in nodes:
            self._numbers.update(key for operand in self._find_numeric_operands(node) if (key := _key_of(operand)))
        self._read_assignments()

        self.returns_integer = isinstance(function.returns, ast.Name) and function.returns.id == "int"
        self.indices = _add_source_names(names_in(_find_index_expressions(nodes)), self._assignments)
        """Names that an index or a range depends on."""
        self.call_arguments = names_in(
            argument
            for node in nodes
            if isinstance(node, ast.Call) and not is_maths_call(node)
            for argument in (*node.args, *(keyword.value for keyword in node.keywords))
        )
        """Names given to functions that may accept whole numbers only."""

    def is_number(self, node: ast.expr) -> bool:
        """Return whether arithmetic is likely to work on an expression.

        A comparison does not count as a number, because NumPy refuses to negate one.
        """
        match node:
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                return read_literal(node) is not None
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return True
            case ast.BinOp(left=left, op=op, right=right):
                if not isinstance(op, _ARITHMETIC) or self.is_non_number(left) or self.is_non_number(right):
                    return False
                return isinstance(op, _ONLY_FOR_NUMBERS) or self.is_number(right) or self.is_number(left)
            case ast.IfExp():
                return self.is_number(node.body) and self.is_number(node.orelse)
            case ast.Call(func=ast.Name(id="min" | "max"), args=[_, _, *_]):
                return any(map(self.is_number, node.args))
            case ast.Call() if is_maths_call(node) or (
                isinstance(node.func, ast.Name) and node.func.id in _NUMERIC_BUILTINS
            ):
                return True
        key = _key_of(node)
        return key in self._numbers and key not in self._non_numbers

    def is_non_number(self, node: ast.expr) -> bool:
        """Return whether an expression is known not to be a number, as a list or a string is."""
        match node:
            case ast.Constant(value=value):
                return not isinstance(value, int | float)
            case ast.BinOp():
                return self.is_non_number(node.left) or self.is_non_number(node.right)
            case ast.Call(func=ast.Name(id=name)):
                return name in _COLLECTION_TYPES
            case ast.Name(id=name):
                return name in self._non_numbers
        return isinstance(node, (*_COLLECTIONS, ast.JoinedStr, ast.Lambda))

    def _read_parameters(self, function: Function, nodes: list[ast.AST]) -> None:
        """Classify the parameters. One with no annotation counts as a number unless it is used as something else."""
        doubtful = {"self", "cls"} | {
            child.id
            for node in nodes
            if not self._accepts_number(node)
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Load)
        }
        signature = function.args
        positional = [*signature.posonlyargs, *signature.args]
        defaults = [*[None] * (len(positional) - len(signature.defaults)), *signature.defaults, *signature.kw_defaults]
        for parameter, default in zip([*positional, *signature.kwonlyargs], defaults, strict=True):
            annotation = ast.unparse(parameter.annotation).strip("'") if parameter.annotation else ""
            if _NUMERIC_TYPE.fullmatch(annotation):
                self._numbers.add(parameter.arg)
            elif annotation.partition("[")[0].lower() in _COLLECTION_TYPES or (default and self.is_non_number(default)):
                self._non_numbers.add(parameter.arg)
            elif not annotation and parameter.arg not in doubtful:
                self._numbers.add(parameter.arg)

    def _accepts_number(self, node: ast.AST) -> bool:
        """Return whether a direct child of this node could be a number."""
        match node:
            case ast.BinOp():
                return not self.is_non_number(node)
            case ast.Compare():
                return all(isinstance(op, _ORDER) for op in node.ops)
            case ast.Call(func=ast.Name(id="min" | "max"), args=[_, _, *_]):
                return True
            case ast.Call():
                return is_maths_call(node)
        return isinstance(node, ast.Return | ast.AugAssign)

    def _read_assignments(self) -> None:
        """Classify each assigned name by the value that it is given."""
        for name, value in self._assignments:
            if self.is_non_number(value):
                self._non_numbers.add(name)
            elif self.is_number(value):
                self._numbers.add(name)

    def _find_numeric_operands(self, node: ast.AST) -> Iterable[ast.expr]:
        """Return the children of a node that must be numbers, judging by how the node uses them."""
        match node:
            case ast.BinOp() if self.is_number(node):
                return node.left, node.right
            case ast.UnaryOp(op=ast.USub()):
                return (node.operand,)
            case ast.AugAssign() if self.is_number(node.target) and not self.is_non_number(node.value):
                return (node.value,)
            case ast.Compare(left=left, ops=[op], comparators=[right]) if isinstance(op, _ORDER):
                return (left, right) if self.is_number(left) or self.is_number(right) else ()
            case ast.Call() if is_maths_call(node):
                return node.args
            case ast.For(iter=ast.Call(func=ast.Name(id="range"))):
                return (node.target,)
            case ast.comprehension(iter=ast.Call(func=ast.Name(id="range"))):
                return (node.target,)
        return ()


def read_literal(node: ast.expr) -> int | float | None:
    """Return the signed value of a numeric literal, or `None` for any other node."""
    match node:
        case ast.Constant(value=bool()):
            return None
        case ast.Constant(value=int(value) | float(value)) if value < 1e300:
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant() as operand):
            return None if (size := read_literal(operand)) is None else -size
    return None


def is_maths_call(call: ast.Call) -> bool:
    """Return whether a call is to a well-known function of real numbers, such as `math.sqrt`."""
    match call.func:
        case ast.Name(id=name):
            return name in _MATHS
        case ast.Attribute(value=ast.Name(id=module), attr=name):
            return module in _MATHS_MODULES and name in _MATHS
    return False


def find_loop_controls(loop: ast.While) -> frozenset[str]:
    """Return the names whose values decide when a loop ends.

    Changing one of them may hang a candidate, which costs a whole timeout.
    """
    nodes = list(ast.walk(loop))
    tests = [loop.test, *(node.test for node in nodes if isinstance(node, ast.If) and has_early_exit(node))]
    return _add_source_names(names_in(tests), list(_find_assignments(nodes)))


def has_early_exit(branch: ast.If) -> bool:
    """Return whether an `if` statement contains a `break`, `continue` or `return`."""
    return any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in ast.walk(branch))


def names_in(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """Return every name at or below the nodes, whether it is read or assigned."""
    return frozenset(child.id for node in nodes for child in ast.walk(node) if isinstance(child, ast.Name))


def _key_of(node: ast.expr) -> str | None:
    """Return a key that is the same wherever one value is read, or `None` if the node does not read a value."""
    if isinstance(node, ast.Name):
        return node.id
    return ast.unparse(node) if isinstance(node, ast.Attribute | ast.Subscript | ast.Call) else None


def _find_assignments(nodes: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name that the nodes assign, with the expression that it is given."""
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs: Iterable[tuple[ast.expr, ast.expr]] = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = zip(target.elts, node.value.elts, strict=False)
                yield from ((name.id, value) for name, value in pairs if isinstance(name, ast.Name))


def _find_index_expressions(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """Yield the expressions that are used as an index or as an argument of `range`."""
    for node in nodes:
        match node:
            case ast.Subscript(slice=index) if not isinstance(index, ast.Compare):
                yield index
            case ast.Call(func=ast.Name(id="range")):
                yield from node.args


def _add_source_names(names: frozenset[str], assignments: list[tuple[str, ast.expr]]) -> frozenset[str]:
    """Return these names, and all the names that they are computed from by arithmetic."""
    sources = [(name, _find_operand_names(value)) for name, value in assignments]
    while more := {source for name, found in sources if name in names for source in found} - names:
        names = names | more
    return names


def _find_operand_names(node: ast.expr) -> set[str]:
    """Return the names that an arithmetic expression is computed from."""
    match node:
        case ast.Name():
            return {node.id}
        case ast.BinOp():
            return _find_operand_names(node.left) | _find_operand_names(node.right)
        case ast.UnaryOp():
            return _find_operand_names(node.operand)
        case ast.Call(func=ast.Name(id="int" | "round" | "abs" | "min" | "max"), keywords=[]):
            return {name for argument in node.args for name in _find_operand_names(argument)}
    return set()
