"""Finding the places in a Python target that may change, and what is in scope at each."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate

from evolve.proposers.builtin.expression import SYMBOLS, Binding, Expression, binding_of, operand_bindings
from evolve.proposers.builtin.usage import ValueUsage, is_maths, leaves_early, literal, names_in, steering
from evolve.source.names import Function
from evolve.source.syntax import parse, split_lines

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
_LAMBDA = "<lambda>"
_SEED = re.compile(r"seed|random_state|default_rng|RandomState")


class SiteRole(Enum):
    """What may stand at a site."""

    REAL = auto()
    """Any arithmetic."""
    WHOLE = auto()
    """Arithmetic that brings in no fraction."""
    SETTING = auto()
    """A literal of the same type and sign."""
    EXPONENT = auto()
    """A literal close to the present one: a large power of a whole number would never finish."""
    CONDITION = auto()
    """A comparison of sizes, `True` or `False`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Part:
    """An expression of a target, as it is written."""

    expression: Expression
    names: frozenset[str]
    """The names that it reads."""
    size: int
    """Its count of operators and operands."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Site:
    """A part that may change."""

    part: Part
    node: ast.expr
    start: int
    end: int
    """With `start`, its place in the text, any brackets of its own included."""
    needs: int
    """The binding that its place needs."""
    role: SiteRole
    scope: frozenset[str]
    """The names that are sure to have a value there."""
    function: str
    """The name of the innermost function around it."""
    operands: tuple[Expression, ...]
    """Those of its operator, if they can be written anew without losing a comment."""
    inner: tuple[Part, ...]
    """The numbers within it, any of which could stand for the whole."""
    outermost: bool
    """Whether it is a whole formula, rather than an operand."""
    commented: bool


@dataclass(frozen=True, slots=True)
class Survey:
    """What a target offers."""

    sites: tuple[Site, ...]
    parts: tuple[Part, ...]
    """Its distinct numeric expressions and names, literals apart: the material for new terms."""
    expression_of: Callable[[ast.expr], Expression]
    """The text of a node within a site."""


def survey(text: str, observed: Mapping[str, Iterable[str]] | None = None) -> Survey:
    """Decorators, signatures, annotations, strings, indices, assertions and the exits of loops hold no site.

    `observed` holds, by the name of a function, the expressions that were seen to be numbers in it.
    """
    surveyor = _Surveyor(text, observed or {})
    surveyor.block(parse(text).body, _Context())
    return Survey(tuple(surveyor.sites), tuple(surveyor.parts.values()), surveyor.expression)


@dataclass(frozen=True, slots=True)
class _Context:
    usage: ValueUsage | None = None
    """`None` outside any function, where only literals change."""
    scope: frozenset[str] = frozenset()
    steering: frozenset[str] | None = None
    """`None` outside any `while` loop."""
    function: str = ""

    def knowing(self, names: Iterable[str]) -> "_Context":
        return _Context(self.usage, self.scope.union(names), self.steering, self.function)


class _Surveyor:
    def __init__(self, text: str, observed: Mapping[str, Iterable[str]]) -> None:
        self._observed = observed
        self.sites: list[Site] = []
        self.parts: dict[str, Part] = {}
        self._text = text
        self._lines = split_lines(text)
        self._line_starts = [0, *accumulate(map(len, self._lines))]

    def block(self, statements: list[ast.stmt], context: _Context) -> _Context:
        """Survey statements, and return the context that follows them."""
        for statement in statements:
            context = self._statement(statement, context)
        return context

    def _statement(self, node: ast.stmt, context: _Context) -> _Context:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._function(node, context)
            case ast.ClassDef():
                self.block(node.body, _Context())
            case ast.Return(value=ast.expr() as value):
                self._visit(
                    value, SiteRole.WHOLE if context.usage and context.usage.returns_whole else SiteRole.REAL, context
                )
            case ast.Expr():
                self._visit(node.value, SiteRole.REAL, context)
            case ast.Assign():
                return self._assignment(node.targets, node.value, context)
            case ast.AnnAssign(value=ast.expr() as value) | ast.AugAssign(value=value):
                return self._assignment([node.target], value, context)
            case ast.Delete():
                return replace(context, scope=context.scope - names_in(node.targets))
            case ast.If():
                if context.steering is None or not leaves_early(node):
                    self._visit(node.test, SiteRole.REAL, context)
                return replace(
                    context, scope=self.block(node.body, context).scope & self.block(node.orelse, context).scope
                )
            case ast.For() | ast.AsyncFor():
                self._visit(node.iter, SiteRole.SETTING, context)
                self.block(node.body, context.knowing(_bound(node.target)))
                self.block(node.orelse, context)
            case ast.While():
                self.block(node.body, replace(context, steering=steering(node).union(context.steering or ())))
                self.block(node.orelse, context)
            case ast.With() | ast.AsyncWith():
                return self.block(node.body, context)
            case ast.Try():
                for body in (node.body + node.orelse, *(handler.body for handler in node.handlers), node.finalbody):
                    self.block(body, context)
            case ast.Match():
                for case in node.cases:
                    self.block(case.body, context)
        return context

    def _function(self, node: Function, context: _Context) -> None:
        usage = ValueUsage(node, [*self._observed.get(node.name, ()), *self._observed.get(_LAMBDA, ())])
        own = _bound(*node.body)
        read = names_in(node.body)
        parameters = _parameters(node.args)
        # What is read and never bound here comes from outside, so it has a value everywhere in the function.
        outside = (read | context.scope) - own
        for name in parameters:
            if usage.is_number(ast.Name(name, ast.Load())):
                self.parts.setdefault(name, Part(expression=Expression(name), names=frozenset([name]), size=1))
        self.block(node.body, _Context(usage, outside.union(parameters), function=node.name))

    def _assignment(self, targets: list[ast.expr], value: ast.expr, context: _Context) -> _Context:
        names, usage = names_in(targets), context.usage
        if names & (context.steering or set()) or any(_SEED.search(name.lower()) for name in names):
            return context.knowing(_bound(*targets))
        if usage is None or names & usage.indices:
            role = SiteRole.SETTING
        else:
            role = _role_for_a_call(value) if names & usage.passed_on else SiteRole.REAL
        self._visit(value, role, context)
        for target in targets:
            if isinstance(target, ast.Name) and usage and usage.is_number(target):
                self.parts.setdefault(target.id, self._part(target))
        return context.knowing(_bound(*targets))

    def _visit(self, node: ast.expr, role: SiteRole, context: _Context, needs: int = Binding.ANY) -> list[Part]:
        """Record the sites of an expression. Returns the numbers that could stand for it, itself included."""
        usage = context.usage
        if usage is None and role in (SiteRole.REAL, SiteRole.WHOLE):
            role = SiteRole.SETTING
        if literal(node) is not None:
            return [self._record(node, role, context, needs, [])]
        inner = self._descend(node, role, context)
        if role in (SiteRole.REAL, SiteRole.WHOLE) and usage and usage.is_number(node):
            part = self._record(node, role, context, needs, inner)
            if part.names and _is_movable(part, node):
                self.parts.setdefault(part.expression.text, part)
            return [part, *inner]
        if _is_condition(node):
            self._record(node, SiteRole.CONDITION, context, needs, [])
        return []

    def _descend(self, node: ast.expr, role: SiteRole, context: _Context) -> list[Part]:
        match node:
            case ast.BinOp(left=left, op=op, right=right):
                if type(op) not in SYMBOLS or (context.usage and context.usage.is_other(node)):
                    self._visit_all([left, right], SiteRole.SETTING, context, Binding.SIGN)
                    return []
                on_left, on_right = operand_bindings(SYMBOLS[type(op)])
                inner = self._visit(left, role, context, on_left)
                if isinstance(op, ast.Pow):
                    self._visit(right, SiteRole.EXPONENT, context, on_right)
                    return inner
                return inner + self._visit(right, role, context, on_right)
            case ast.UnaryOp(op=op):
                needs = Binding.COMPARISON if isinstance(op, ast.Not) else Binding.SIGN
                return self._visit(node.operand, role, context, needs)
            case ast.Compare():
                self._visit_all([node.left, *node.comparators], SiteRole.REAL, context, Binding.BITS)
            case ast.BoolOp():
                self._visit_all(node.values, role, context, Binding.COMPARISON)
            case ast.IfExp():
                self._visit(node.test, SiteRole.REAL, context, Binding.LOGIC)
                return self._visit_all([node.body, node.orelse], role, context, Binding.LOGIC)
            case ast.Call():
                return self._call(node, role, context)
            case ast.Tuple() | ast.List() | ast.Set():
                self._visit_all(node.elts, role, context)
            case ast.Dict():
                self._visit_all(node.values, SiteRole.SETTING, context)
            case ast.Subscript(slice=ast.Slice(lower=lower, upper=upper)):
                self._visit_all(filter(None, (lower, upper)), SiteRole.SETTING, context)
                self._visit(node.value, SiteRole.SETTING, context, Binding.ATOM)
            case ast.Attribute(value=value) | ast.Subscript(value=value) | ast.Await(value=value):
                if not isinstance(value, ast.Name | ast.Attribute | ast.Subscript | ast.Constant):
                    self._descend(value, role, context)
            case ast.Yield(value=ast.expr() as value):
                self._visit(value, role, context)
            case ast.Lambda():
                self._visit(
                    node.body, SiteRole.REAL, replace(context.knowing(_parameters(node.args)), function=_LAMBDA)
                )
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                for clause in node.generators:
                    self._visit(clause.iter, SiteRole.SETTING, context, Binding.LOGIC)
                    context = context.knowing(_bound(clause.target))
                    self._visit_all(clause.ifs, SiteRole.REAL, context, Binding.LOGIC)
                self._visit(node.value if isinstance(node, ast.DictComp) else node.elt, role, context)
        return []

    def _call(self, node: ast.Call, role: SiteRole, context: _Context) -> list[Part]:
        name = node.func.id if isinstance(node.func, ast.Name) else getattr(node.func, "attr", "")
        if name == "print" or _SEED.search(name):
            return []
        self._descend(node.func, role, context)
        for keyword in node.keywords:
            # A new seed would only fit the noise of the score, and another axis is rarely one that exists.
            if not _SEED.search(keyword.arg or "") and keyword.arg not in ("axis", "dim"):
                self._visit(keyword.value, _role_for_a_call(keyword.value), context)
        if is_maths(node) or _is_extreme(node):
            return self._visit_all(node.args, role, context)
        for argument in node.args:
            fixed = name == "range" or role not in (SiteRole.REAL, SiteRole.WHOLE)
            self._visit(argument, SiteRole.SETTING if fixed else _role_for_a_call(argument), context)
        return []

    def _visit_all(
        self, nodes: Iterable[ast.expr], role: SiteRole, context: _Context, needs: int = Binding.ANY
    ) -> list[Part]:
        return [part for node in nodes for part in self._visit(node, role, context, needs)]

    def _record(self, node: ast.expr, role: SiteRole, context: _Context, needs: int, inner: list[Part]) -> Part:
        part = self._part(node)
        start, end = self._span(node)
        commented = "#" in self._text[start:end]
        # Around an operand, brackets can only be its own. Elsewhere they may be a call's.
        if needs > Binding.ANY and self._text[start - 1] == "(" and self._text[end : end + 1] == ")":
            start, end = start - 1, end + 1
        operands = () if commented else tuple(self.expression(operand) for operand in _operands(node))
        self.sites.append(
            Site(
                part=part,
                node=node,
                start=start,
                end=end,
                needs=needs,
                role=role,
                scope=context.scope,
                function=context.function,
                operands=operands,
                inner=tuple(inner),
                outermost=needs == Binding.ANY,
                commented=commented,
            )
        )
        return part

    def _part(self, node: ast.expr) -> Part:
        nodes = [child for child in ast.walk(node) if isinstance(child, ast.expr)]
        names = frozenset(child.id for child in nodes if isinstance(child, ast.Name))
        return Part(expression=self.expression(node), names=names - {"abs"}, size=len(nodes))

    def expression(self, node: ast.expr) -> Expression:
        start, end = self._span(node)
        return Expression(self._text[start:end], binding_of(node))

    def _span(self, node: ast.expr) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        """The parser counts columns in bytes of UTF-8."""
        return self._line_starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())


def _bound(*nodes: ast.AST) -> frozenset[str]:
    names = set()
    for child in (child for node in nodes for child in ast.walk(node)):
        match child:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.MatchAs(name=str(name)):
                names.add(name)
    return frozenset(names)


def _parameters(signature: ast.arguments) -> list[str]:
    parameters = (*signature.posonlyargs, *signature.args, signature.vararg, *signature.kwonlyargs, signature.kwarg)
    return [parameter.arg for parameter in parameters if parameter]


def _role_for_a_call(argument: ast.expr) -> SiteRole:
    """An unknown function may want a count, unless it is given a fraction already."""
    if literal(argument) is not None or isinstance(argument, ast.Tuple | ast.List | ast.Name):
        return SiteRole.SETTING
    if isinstance(argument, _COMPREHENSIONS):
        return SiteRole.REAL
    for node in ast.walk(argument):
        if isinstance(node, ast.Div) or (isinstance(node, ast.Constant) and isinstance(node.value, float)):
            return SiteRole.REAL
    return SiteRole.WHOLE


def _is_extreme(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="min" | "max"), args=[_, _, *_], keywords=[]):
            return True
    return False


def _is_condition(node: ast.expr) -> bool:
    match node:
        case ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]) | ast.Constant(value=bool()):
            return True
    return False


def _is_movable(part: Part, node: ast.expr) -> bool:
    """Whether a copy can stand on any line, with no effect but its value."""
    effects = (ast.Await, ast.NamedExpr, ast.Yield, ast.YieldFrom)
    return "\n" not in part.expression.text and not any(isinstance(child, effects) for child in ast.walk(node))


def _operands(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp():
            return [node.left, node.right]
        case ast.Compare():
            return [node.left, *node.comparators]
    return []
