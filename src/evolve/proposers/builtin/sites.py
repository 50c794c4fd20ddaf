"""Finds the places in a Python target that may be mutated, and the names that are in scope at each."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate

from evolve.proposers.builtin.expression import SYMBOLS, Expression, Precedence, operand_precedences_of, precedence_of
from evolve.proposers.builtin.usage import (
    ValueUsage,
    find_loop_controls,
    has_early_exit,
    is_maths_call,
    names_in,
    read_literal,
)
from evolve.source.names import Function
from evolve.source.syntax import parse, split_lines

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
_LAMBDA = "<lambda>"
_SEED = re.compile(r"seed|random_state|default_rng|RandomState")


class SiteRole(Enum):
    """The kind of expression that may be put at a site."""

    REAL = auto()
    """Any arithmetic."""
    INTEGER = auto()
    """Arithmetic that keeps integers as integers."""
    SETTING = auto()
    """A literal of the same type and sign."""
    EXPONENT = auto()
    """A literal close to the present one, because a large power of an integer would never finish."""
    CONDITION = auto()
    """An ordering comparison, `True` or `False`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Subexpression:
    """An expression of a target, as it is written."""

    expression: Expression
    names: frozenset[str]
    """The names that it reads."""
    size: int
    """The number of its operators and operands."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Site:
    """A place in a target whose expression may be mutated."""

    part: Subexpression
    node: ast.expr
    start: int
    end: int
    """With `start`, its span in the text. The span includes the expression's own brackets."""
    min_precedence: int
    """The lowest precedence that an expression may have here without brackets."""
    role: SiteRole
    scope: frozenset[str]
    """The names that are sure to have a value there."""
    function: str
    """The name of the innermost function around it."""
    operands: tuple[Expression, ...]
    """The operands of its operator. This is empty if rewriting them would lose a comment."""
    inner: tuple[Subexpression, ...]
    """The numeric expressions within it, any of which could replace it."""
    is_outermost: bool
    """Whether it is a whole formula, rather than an operand."""
    has_comment: bool


@dataclass(frozen=True, slots=True)
class TargetSites:
    """The sites of a target, and the expressions that mutations can reuse."""

    sites: tuple[Site, ...]
    parts: tuple[Subexpression, ...]
    """Its distinct numeric expressions and names, except literals. New terms are built from these."""
    expression_of: Callable[[ast.expr], Expression]
    """Returns the text of a node within a site."""


def find_sites(text: str, observed: Mapping[str, Iterable[str]] | None = None) -> TargetSites:
    """Find the sites of a target. Each site is listed after the sites within it.

    Decorators, signatures, annotations, strings, indices, assertions and the exits of loops have no sites. `observed`
    maps the name of a function to the expressions that were seen to be numbers in it.
    """
    finder = _SiteFinder(text, observed or {})
    finder.visit_block(parse(text).body, _Context())
    return TargetSites(tuple(finder.sites), tuple(finder.parts.values()), finder.expression_of)


@dataclass(frozen=True, slots=True)
class _Context:
    """What is known at one point in the target."""

    usage: ValueUsage | None = None
    """`None` outside any function, where only literals change."""
    scope: frozenset[str] = frozenset()
    loop_controls: frozenset[str] | None = None
    """The names that decide when an enclosing `while` loop ends, or `None` outside any such loop."""
    function: str = ""

    def add_names(self, names: Iterable[str]) -> "_Context":
        """Return a copy of the context with these names in scope too."""
        return _Context(self.usage, self.scope.union(names), self.loop_controls, self.function)


class _SiteFinder:
    """Walks the syntax tree of a target, and collects its sites and reusable expressions."""

    def __init__(self, text: str, observed: Mapping[str, Iterable[str]]) -> None:
        self._observed = observed
        self.sites: list[Site] = []
        self.parts: dict[str, Subexpression] = {}
        self._text = text
        self._lines = split_lines(text)
        self._line_starts = [0, *accumulate(map(len, self._lines))]

    def visit_block(self, statements: list[ast.stmt], context: _Context) -> _Context:
        """Record the sites of some statements, and return the context that follows them."""
        for statement in statements:
            context = self._visit_statement(statement, context)
        return context

    def _visit_statement(self, node: ast.stmt, context: _Context) -> _Context:
        """Record the sites of one statement, and return the context that follows it."""
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._visit_function(node, context)
            case ast.ClassDef():
                self.visit_block(node.body, _Context())
            case ast.Return(value=ast.expr() as value):
                self._visit(
                    value,
                    SiteRole.INTEGER if context.usage and context.usage.returns_integer else SiteRole.REAL,
                    context,
                )
            case ast.Expr():
                self._visit(node.value, SiteRole.REAL, context)
            case ast.Assign():
                return self._visit_assignment(node.targets, node.value, context)
            case ast.AnnAssign(value=ast.expr() as value) | ast.AugAssign(value=value):
                return self._visit_assignment([node.target], value, context)
            case ast.Delete():
                return replace(context, scope=context.scope - names_in(node.targets))
            case ast.If():
                if context.loop_controls is None or not has_early_exit(node):
                    self._visit(node.test, SiteRole.REAL, context)
                return replace(
                    context,
                    scope=self.visit_block(node.body, context).scope & self.visit_block(node.orelse, context).scope,
                )
            case ast.For() | ast.AsyncFor():
                self._visit(node.iter, SiteRole.SETTING, context)
                self.visit_block(node.body, context.add_names(_find_bound_names(node.target)))
                self.visit_block(node.orelse, context)
            case ast.While():
                self.visit_block(
                    node.body,
                    replace(context, loop_controls=find_loop_controls(node).union(context.loop_controls or ())),
                )
                self.visit_block(node.orelse, context)
            case ast.With() | ast.AsyncWith():
                return self.visit_block(node.body, context)
            case ast.Try():
                for body in (node.body + node.orelse, *(handler.body for handler in node.handlers), node.finalbody):
                    self.visit_block(body, context)
            case ast.Match():
                for case in node.cases:
                    self.visit_block(case.body, context)
        return context

    def _visit_function(self, node: Function, context: _Context) -> None:
        usage = ValueUsage(node, [*self._observed.get(node.name, ()), *self._observed.get(_LAMBDA, ())])
        local_names = _find_bound_names(*node.body)
        used_names = names_in(node.body)
        parameters = _list_parameters(node.args)
        # A name that is read but never assigned here comes from outside, so it has a value in the whole function.
        outside = (used_names | context.scope) - local_names
        for name in parameters:
            if usage.is_number(ast.Name(name, ast.Load())):
                self.parts.setdefault(name, Subexpression(expression=Expression(name), names=frozenset([name]), size=1))
        self.visit_block(node.body, _Context(usage, outside.union(parameters), function=node.name))

    def _visit_assignment(self, targets: list[ast.expr], value: ast.expr, context: _Context) -> _Context:
        """Record the sites of an assigned value, unless it is a random seed or controls a loop."""
        names, usage = names_in(targets), context.usage
        if names & (context.loop_controls or set()) or any(_SEED.search(name.lower()) for name in names):
            return context.add_names(_find_bound_names(*targets))
        if usage is None or names & usage.indices:
            role = SiteRole.SETTING
        else:
            role = _choose_argument_role(value) if names & usage.call_arguments else SiteRole.REAL
        self._visit(value, role, context)
        for target in targets:
            if isinstance(target, ast.Name) and usage and usage.is_number(target):
                self.parts.setdefault(target.id, self._make_part(target))
        return context.add_names(_find_bound_names(*targets))

    def _visit(
        self, node: ast.expr, role: SiteRole, context: _Context, min_precedence: int = Precedence.ANY
    ) -> list[Subexpression]:
        """Record the sites of an expression. Return its numeric parts that could replace it, and itself."""
        usage = context.usage
        if usage is None and role in (SiteRole.REAL, SiteRole.INTEGER):
            role = SiteRole.SETTING
        if read_literal(node) is not None:
            return [self._record_site(node, role, context, min_precedence, [])]
        inner = self._visit_children(node, role, context)
        if role in (SiteRole.REAL, SiteRole.INTEGER) and usage and usage.is_number(node):
            part = self._record_site(node, role, context, min_precedence, inner)
            if part.names and _is_movable(part, node):
                self.parts.setdefault(part.expression.text, part)
            return [part, *inner]
        if _is_condition(node):
            self._record_site(node, SiteRole.CONDITION, context, min_precedence, [])
        return []

    def _visit_children(self, node: ast.expr, role: SiteRole, context: _Context) -> list[Subexpression]:
        """Record the sites below an expression, and return the numeric parts that could replace it."""
        match node:
            case ast.BinOp(left=left, op=op, right=right):
                if type(op) not in SYMBOLS or (context.usage and context.usage.is_non_number(node)):
                    self._visit_all([left, right], SiteRole.SETTING, context, Precedence.SIGN)
                    return []
                on_left, on_right = operand_precedences_of(SYMBOLS[type(op)])
                inner = self._visit(left, role, context, on_left)
                if isinstance(op, ast.Pow):
                    self._visit(right, SiteRole.EXPONENT, context, on_right)
                    return inner
                return inner + self._visit(right, role, context, on_right)
            case ast.UnaryOp(op=op):
                min_precedence = Precedence.COMPARISON if isinstance(op, ast.Not) else Precedence.SIGN
                return self._visit(node.operand, role, context, min_precedence)
            case ast.Compare():
                self._visit_all([node.left, *node.comparators], SiteRole.REAL, context, Precedence.BITS)
            case ast.BoolOp():
                self._visit_all(node.values, role, context, Precedence.COMPARISON)
            case ast.IfExp():
                self._visit(node.test, SiteRole.REAL, context, Precedence.LOGIC)
                return self._visit_all([node.body, node.orelse], role, context, Precedence.LOGIC)
            case ast.Call():
                return self._visit_call(node, role, context)
            case ast.Tuple() | ast.List() | ast.Set():
                self._visit_all(node.elts, role, context)
            case ast.Dict():
                self._visit_all(node.values, SiteRole.SETTING, context)
            case ast.Subscript(slice=ast.Slice(lower=lower, upper=upper)):
                self._visit_all(filter(None, (lower, upper)), SiteRole.SETTING, context)
                self._visit(node.value, SiteRole.SETTING, context, Precedence.ATOM)
            case ast.Attribute(value=value) | ast.Subscript(value=value) | ast.Await(value=value):
                if not isinstance(value, ast.Name | ast.Attribute | ast.Subscript | ast.Constant):
                    self._visit_children(value, role, context)
            case ast.Yield(value=ast.expr() as value):
                self._visit(value, role, context)
            case ast.Lambda():
                self._visit(
                    node.body, SiteRole.REAL, replace(context.add_names(_list_parameters(node.args)), function=_LAMBDA)
                )
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                for clause in node.generators:
                    self._visit(clause.iter, SiteRole.SETTING, context, Precedence.LOGIC)
                    context = context.add_names(_find_bound_names(clause.target))
                    self._visit_all(clause.ifs, SiteRole.REAL, context, Precedence.LOGIC)
                self._visit(node.value if isinstance(node, ast.DictComp) else node.elt, role, context)
        return []

    def _visit_call(self, node: ast.Call, role: SiteRole, context: _Context) -> list[Subexpression]:
        name = node.func.id if isinstance(node.func, ast.Name) else getattr(node.func, "attr", "")
        if name == "print" or _SEED.search(name):
            return []
        self._visit_children(node.func, role, context)
        for keyword in node.keywords:
            # A new seed would only fit the noise of the score, and another axis is rarely one that exists.
            if not _SEED.search(keyword.arg or "") and keyword.arg not in ("axis", "dim"):
                self._visit(keyword.value, _choose_argument_role(keyword.value), context)
        if is_maths_call(node) or _is_min_or_max(node):
            return self._visit_all(node.args, role, context)
        for argument in node.args:
            fixed = name == "range" or role not in (SiteRole.REAL, SiteRole.INTEGER)
            self._visit(argument, SiteRole.SETTING if fixed else _choose_argument_role(argument), context)
        return []

    def _visit_all(
        self, nodes: Iterable[ast.expr], role: SiteRole, context: _Context, min_precedence: int = Precedence.ANY
    ) -> list[Subexpression]:
        return [part for node in nodes for part in self._visit(node, role, context, min_precedence)]

    def _record_site(
        self, node: ast.expr, role: SiteRole, context: _Context, min_precedence: int, inner: list[Subexpression]
    ) -> Subexpression:
        """Record a node as a site, and return its expression."""
        part = self._make_part(node)
        start, end = self._span_of(node)
        has_comment = "#" in self._text[start:end]
        # Brackets around an operand belong to that operand. Brackets around anything else may belong to a call.
        if min_precedence > Precedence.ANY and self._text[start - 1] == "(" and self._text[end : end + 1] == ")":
            start, end = start - 1, end + 1
        operands = () if has_comment else tuple(self.expression_of(operand) for operand in _operands_of(node))
        self.sites.append(
            Site(
                part=part,
                node=node,
                start=start,
                end=end,
                min_precedence=min_precedence,
                role=role,
                scope=context.scope,
                function=context.function,
                operands=operands,
                inner=tuple(inner),
                is_outermost=min_precedence == Precedence.ANY,
                has_comment=has_comment,
            )
        )
        return part

    def _make_part(self, node: ast.expr) -> Subexpression:
        nodes = [child for child in ast.walk(node) if isinstance(child, ast.expr)]
        names = frozenset(child.id for child in nodes if isinstance(child, ast.Name))
        return Subexpression(expression=self.expression_of(node), names=names - {"abs"}, size=len(nodes))

    def expression_of(self, node: ast.expr) -> Expression:
        """Return a node's text, as it is written in the target."""
        start, end = self._span_of(node)
        return Expression(self._text[start:end], precedence_of(node))

    def _span_of(self, node: ast.expr) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset_of(node.lineno, node.col_offset), self._offset_of(node.end_lineno, node.end_col_offset)

    def _offset_of(self, line: int, column: int) -> int:
        """Return the index in the text of a parser's position, whose column counts bytes of UTF-8."""
        return self._line_starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())


def _find_bound_names(*nodes: ast.AST) -> frozenset[str]:
    names = set()
    for child in (child for node in nodes for child in ast.walk(node)):
        match child:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.MatchAs(name=str(name)):
                names.add(name)
    return frozenset(names)


def _list_parameters(signature: ast.arguments) -> list[str]:
    parameters = (*signature.posonlyargs, *signature.args, signature.vararg, *signature.kwonlyargs, signature.kwarg)
    return [parameter.arg for parameter in parameters if parameter]


def _choose_argument_role(argument: ast.expr) -> SiteRole:
    """Choose the role of an argument to an unknown function.

    The function may need an integer, so fractions are allowed only if the argument already has one.
    """
    if read_literal(argument) is not None or isinstance(argument, ast.Tuple | ast.List | ast.Name):
        return SiteRole.SETTING
    if isinstance(argument, _COMPREHENSIONS):
        return SiteRole.REAL
    for node in ast.walk(argument):
        if isinstance(node, ast.Div) or (isinstance(node, ast.Constant) and isinstance(node.value, float)):
            return SiteRole.REAL
    return SiteRole.INTEGER


def _is_min_or_max(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="min" | "max"), args=[_, _, *_], keywords=[]):
            return True
    return False


def _is_condition(node: ast.expr) -> bool:
    match node:
        case ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]) | ast.Constant(value=bool()):
            return True
    return False


def _is_movable(part: Subexpression, node: ast.expr) -> bool:
    """Return whether an expression can be copied elsewhere, since it fits one line and has no side effect."""
    effects = (ast.Await, ast.NamedExpr, ast.Yield, ast.YieldFrom)
    return "\n" not in part.expression.text and not any(isinstance(child, effects) for child in ast.walk(node))


def _operands_of(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp():
            return [node.left, node.right]
        case ast.Compare():
            return [node.left, *node.comparators]
    return []
