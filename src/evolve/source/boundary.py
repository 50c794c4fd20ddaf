"""Divides a project's Python between the scorer and the candidate, and writes each side's version of its files.

A top-level statement that holds a target belongs to the candidate. The candidate may also use what the original
targets use, and what is free: libraries, scalar constants, ranges, and functions that grade a target's result. Any
other name that the scorer uses is withheld.

A name is written `path::name` throughout.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from evolve.program import Program
from evolve.source.decorators import Mark
from evolve.source.document import Document, Span
from evolve.source.imports import Modules
from evolve.source.name_graph import NameGraph, Statement, find_changed_object
from evolve.source.names import (
    Definition,
    Function,
    bound_names,
    dotted_name,
    imported_names,
    is_main_guard,
    root_name,
)
from evolve.source.project import Sources
from evolve.source.syntax import parse_cached, span_of
from evolve.source.target_file import TargetFile, parse_document

_MEASURE_THE_PROCESS = {"resource", "psutil", "tracemalloc", "cProfile", "memory_profiler", "coverage"}
_NOW = {"now", "utcnow"}
_DURATIONS = {"total_seconds", "seconds", "microseconds", "timestamp", "timedelta"}
"""Without one of these, a time from `datetime` is only a label, as in a log."""
_RUNTIME = "evolve.executor.worker.separation"


@dataclass(frozen=True, kw_only=True)
class CandidateView:
    """What the candidate's process holds of the project, for one program."""

    files: Mapping[str, bytes]
    """The files that differ from the project's, since some of their statements are left out."""
    variables: tuple[str, ...]
    """The names whose values come from the scorer."""
    definitions: tuple[str, ...]
    """The functions and classes that those files define."""


@dataclass(frozen=True)
class _CandidateFile:
    """The candidate's version of a file, before a program is written into it."""

    edits: Mapping[str, str]
    """The text that replaces each statement that is left out, by its tree."""
    document: Document
    defined: set[str]
    """The names that its statements bind."""


class Boundary:
    """Which of a project's names belong to the scorer, and which the candidate may use."""

    def __init__(
        self, modules: Modules, paths: Sequence[str], sources: Sources, script: str, shared: Collection[str] = ()
    ) -> None:
        """`paths` are the modules that the `script` can reach, and `shared` is the `share` setting."""
        self._modules, self._sources, self._script, self._shared = modules, sources, script, frozenset(shared)
        self.paths = tuple(paths)
        self._graph = NameGraph(modules, sources, script)
        self._dump_original = cache(ast.dump)
        self._find_division = lru_cache(maxsize=16)(self._divide)

    @cached_property
    def obstacle(self) -> str | None:
        """Why the two sides cannot run in separate processes, as far as the source shows."""
        if not self._targets:
            return "no target is Python code"
        for each in self._targets:
            if any(_contains(each.node, mark.node) for mark in self._list_scoring_marks(each.path)):
                return "a target is defined inside the scorer's own code"
            if self._may_act_on_the_scorer(each):
                return "a target is part of a top-level statement that is no definition"
        attributes = _list_attributes(self._scorer_statements)
        for each in self._scorer_statements:
            nodes = list(ast.walk(each.node))
            libraries = {**self._graph.list_imports(each.path), **imported_names(nodes)}
            used = {libraries.get(node.id, "").partition(".")[0] for node in nodes if isinstance(node, ast.Name)}
            if found := sorted(used & _MEASURE_THE_PROCESS):
                return f"the scorer measures its own process, with {found[0]}"
            if "datetime" in used and not attributes.isdisjoint(_DURATIONS) and _list_attributes([each]) & _NOW:
                return "the scorer reads a clock through datetime"
        return None

    def _may_act_on_the_scorer(self, target: Statement) -> bool:
        """Tell whether a target's statement defines nothing, and uses more than libraries and other targets."""
        if is_main_guard(target.node):
            return target.path == self._script
        is_assignment = target.kind == "variable" and isinstance(target.node, ast.Assign | ast.AnnAssign)
        if is_assignment or target.kind not in ("other", "variable"):
            return False
        used = self._graph.uses_of(target).read - self._target_names
        return any(self._graph.kind_of(name) not in ("import", "scalar") for name in used)

    @cached_property
    def withheld(self) -> frozenset[str]:
        """The names that a candidate may not use."""
        return frozenset(self._scorers_own - self.problem_variables - self._list_classes(self._scorers_own))

    @cached_property
    def problem_variables(self) -> frozenset[str]:
        """The scorer's variables that a target may read because it has no arguments to get its problem from."""
        paths = {target.path for target in self._sources.targets if self._takes_no_arguments(target.path, target.id)}
        held = {f"{path}::{name}" for path in paths for name in self._sources.files[path].off_limits}
        return frozenset(
            name
            for name in self._scorers_own - held
            if name.partition("::")[0] in paths and self._graph.kind_of(name) == "variable"
        )

    @cached_property
    def returned_variables(self) -> frozenset[str]:
        """The variables that the original targets change and the scorer reads. They are part of the answer."""
        changed = set().union(*(self._graph.uses_of(each).changed for each in self._targets))
        return frozenset(
            name for name in changed & self._scorer_names if self._graph.kind_of(name) in ("variable", "scalar")
        )

    @cached_property
    def changing_variables(self) -> frozenset[str]:
        """The variables that the scorer's functions change in place."""
        functions = (each for each in self._scorer_statements if each.kind in ("function", "class", "other"))
        return frozenset().union(*(self._graph.uses_of(each).changed for each in functions))

    @cached_property
    def data_classes(self) -> frozenset[str]:
        """The classes whose instances reach the scorer as copies: those that it names, and those that are records."""
        own = self._list_classes(self._own)
        records = {name for name in own if not any(_has_methods(each.node) for each in self._graph.providers_of(name))}
        records |= set(filter(self._grades_itself, own))
        return frozenset(self._list_classes(self._scorer_names) | records) - self._target_names

    @cached_property
    def scorer_files(self) -> dict[str, bytes]:
        """The scorer's version of each file with a Python target, with a stub in each target's place."""
        files = {}
        for path in dict.fromkeys(each.path for each in self._targets):
            stubs = {
                each.node: self._write_stub(each) for each in self._graph.list_statements(path) if each.holds_a_target
            }
            files[path] = _replace(
                self._modules.read(path).document, {node: text for node, text in stubs.items() if text}
            )
        return files

    @property
    def has_python_targets(self) -> bool:
        """Whether any target is Python code."""
        return bool(self._targets)

    def is_shared_file(self, path: str) -> bool:
        """Tell whether the `share` setting names a file, or a folder above it."""
        return any(f"{path}/".startswith(f"{name.removeprefix('./').rstrip('/')}/") for name in self._shared)

    @cached_property
    def scorer_literals(self) -> set[str]:
        """The strings that the scorer's code has and the targets' does not. Some may name files."""
        own = [*self._targets, *(each for name in self._own for each in self._graph.providers_of(name))]
        return _list_strings(self._scorer_statements) - _list_strings(own)

    def list_used(self, program: Program) -> set[str]:
        """Return the project's names that a program's own code uses."""
        used: set[str] = set()
        for path, file in self._sources.files.items():
            if file.document.is_python:
                for text in (*program.helpers.get(path, ()), *(program.targets[each.id] for each in file.targets)):
                    try:
                        nodes = parse_cached(text).body
                    except SyntaxError:  # A marked block need not be whole statements.
                        continue
                    used |= self._graph.find_reads(path, nodes, program.helpers.get(path, ()))
        return used

    def find_withheld(self, program: Program) -> str | None:
        """Return the first withheld name that a program uses, without its path, if there is one."""
        texts = [*program.targets.values(), *(text for helpers in program.helpers.values() for text in helpers)]
        if self._withheld_words.isdisjoint(word for text in texts for word in re.findall(r"\w+", text)):
            return None
        used = sorted(self.list_used(program) & self.withheld)
        return used[0].partition("::")[2] if used else None

    @cached_property
    def _withheld_words(self) -> frozenset[str]:
        return frozenset(name.partition("::")[2] for name in self.withheld)

    def build_view(self, program: Program, classes: Iterable[str] | None) -> CandidateView:
        """Work out what the candidate's process holds for a program.

        Args:
            program: The candidate.
            classes: The scorer's classes whose instances are passed to the targets, or `None` if that is not known.
        """
        variables, originals = self._find_division(
            frozenset(self.list_used(program)), None if classes is None else frozenset(classes)
        )
        files, definitions = {}, set[str]()
        for path, original in originals.items():
            file = self._sources.files.get(path)
            files[path], names = (
                _write_program(file, original, program) if file else (original.document.content, original.defined)
            )
            definitions |= {f"{path}::{name}" for name in names}
        return CandidateView(files=files, variables=variables, definitions=tuple(sorted(definitions)))

    def _divide(
        self, used: frozenset[str], classes: frozenset[str] | None
    ) -> tuple[tuple[str, ...], dict[str, _CandidateFile]]:
        """Return the variables that come from the scorer and the candidate's files, for a program that uses `used`."""
        passed = self._list_classes(self._scorers_own) if classes is None else set(classes)
        records = {name for name in self._list_classes(self._scorers_own) if self._is_record(name)}
        records -= self.changing_variables
        blocked = self._scorers_own - self.problem_variables - passed - records
        roots = self._own | used | passed | records
        reached = self._graph.reach(roots, self._follow_definitions, blocked | self._remote)
        needed = reached - blocked
        variables = {
            name for name in needed if name in self._remote or self._graph.kind_of(name) in ("variable", "scalar")
        }
        variables -= self._target_names
        by_value = {name for name in variables if self._graph.kind_of(name) != "scalar"}
        settings = self._list_classes(needed & self._own & self.changing_variables) - variables - self._target_names
        variables |= settings
        paths = {self._script, *self.scorer_files, *(name.partition("::")[0] for name in blocked | by_value | settings)}
        files = {}
        for path in sorted(paths):
            module, edits = self._modules.read(path), self._list_edits(path, needed, by_value, blocked)
            found = {
                node: edits[key] for node in module.tree.body if edits and (key := self._dump_original(node)) in edits
            }
            document = Document(path, _replace(module.document, found))
            files[path] = _CandidateFile(edits, document, bound_names(n for n in module.tree.body if n not in found))
        return tuple(sorted(variables)), files

    def _list_edits(self, path: str, needed: set[str], by_value: set[str], blocked: set[str]) -> dict[str, str]:
        """Return the text that replaces each statement that the candidate's process must not run, by its tree.

        The script keeps only what is needed, since the rest may do anything. Other modules keep all that they can.
        """
        edits, missing = {}, set[str]()
        for each in self._graph.list_statements(path):
            if each.holds_a_target or (each.kind == "import" and not each.full_names & blocked):
                continue
            uses = self._graph.uses_of(each)
            if each.kind == "other":
                is_setup = not uses.read - self._list_libraries(path) and _is_library_call(
                    each.node, self._graph.list_imports(path)
                )
                is_harmless = path != self._script and not (uses.read & (blocked | missing) or uses.changed & by_value)
                is_kept = not is_main_guard(each.node) and (is_harmless or (is_setup and self._precedes_scorer(each)))
            elif each.full_names & (blocked | by_value):
                is_kept = False
            elif each.full_names & needed:
                is_kept = each.kind != "scalar" or not uses.read
            else:
                is_kept = path != self._script and not uses.read & (blocked | missing)
            if not is_kept:
                missing |= each.full_names - needed
                names = "".join(f", {name!r}" for name in sorted(each.names))
                edits[self._dump_original(each.node)] = f"{_load('candidate_process')}.fill(globals(), {path!a}{names})"
        return edits

    def _may_need_import(self, statement: Statement) -> bool:
        """Tell whether the rest of a file names what a marked block imports. If not, only the candidate loads it."""
        return bool(statement.names & {"*", *self._sources.files[statement.path].words_outside}) or (
            getattr(statement.node, "module", None) == "__future__"
        )

    def _write_stub(self, statement: Statement) -> str | None:
        node = statement.node
        if isinstance(node, Definition):
            kind = {ast.ClassDef: "class", ast.AsyncFunctionDef: "async"}.get(type(node), "function")
            names = [node.name]
            if (
                kind == "function"
                and self._graph.find_uses(statement.path, _wrap(node.decorator_list)).read & self._remote
            ):
                kind = "registered"
        else:
            others = (
                each for path in self.paths for each in self._graph.list_statements(path) if not each.holds_a_target
            )
            needed = self._scorer_names.union(*(self._graph.uses_of(each).read for each in others))
            used = set() if is_main_guard(node) else statement.full_names & needed
            kind, names = "value", [name.partition("::")[2] for name in used]
        if statement.kind == "import":
            return None if names or self._may_need_import(statement) else "None"
        listed = "".join(f", {name!r}" for name in sorted(names))
        return f"{_load('scorer_process')}.define(globals(), {statement.path!a}, {kind!r}{listed})"

    @cached_property
    def _targets(self) -> list[Statement]:
        paths = [path for path, file in self._sources.files.items() if file.document.is_python]
        return [each for path in paths for each in self._graph.list_statements(path) if each.holds_a_target]

    @cached_property
    def _target_names(self) -> set[str]:
        return {name for each in self._targets if each.kind != "import" for name in each.full_names}

    @cached_property
    def _own(self) -> set[str]:
        """The names that the original targets use, also through other functions and classes."""
        roots = set().union(*(self._graph.uses_of(each).read for each in self._targets))
        return self._graph.reach(roots, self._follow_definitions) | self._target_names

    @cached_property
    def _scorer_roots(self) -> list[Statement]:
        statements = self._graph.list_statements(self._script)
        roots = [each for each in statements if each.kind == "other"]
        if not self._list_scoring_marks(self._script):  # A benchmark scores at its top level, also in loops.
            roots += [each for each in statements if each.kind == "variable" and not each.holds_a_target]
        for path in self.paths:
            for mark in self._list_scoring_marks(path):
                roots += [each for each in self._graph.list_statements(path) if _contains(each.node, mark.node)]
        return roots

    @cached_property
    def _scorer_names(self) -> set[str]:
        """The names that the scorer uses, short of what is inside the targets."""
        roots = set().union(*(self._graph.uses_of(each).read | each.full_names for each in self._scorer_roots))
        return self._graph.reach(roots, lambda each: not each.holds_a_target)

    @cached_property
    def _scorer_statements(self) -> list[Statement]:
        reached = (each for name in sorted(self._scorer_names) for each in self._graph.providers_of(name))
        return [each for each in dict.fromkeys([*self._scorer_roots, *reached]) if not each.holds_a_target]

    @cached_property
    def _scorers_own(self) -> set[str]:
        """The names that only the scorer uses and that are not free, with the variables that are made from them."""
        free = self._own | self._graders
        found = {
            name
            for name in self._scorer_names - free
            if self._graph.kind_of(name) not in ("import", "scalar") or name in self.changing_variables
            if not {name, name.partition("::")[2]} & self._shared
        }
        for path in self.paths:
            for each in (
                self._graph.list_statements(path) if any(name.startswith(f"{path}::") for name in found) else ()
            ):
                if each.kind == "variable" and self._graph.uses_of(each).read & found:
                    found |= {name for name in each.full_names - free if name.partition("::")[2] not in self._shared}
        return found

    @cached_property
    def _remote(self) -> set[str]:
        """The functions and classes that a candidate may call, but that must run in the scorer's process.

        Those are the ones that change what the scorer reads, as a counted objective does, or that use withheld names.
        """
        found = set()
        for name in (self._own | self._scorer_names) - self._target_names - self.withheld:
            if self._graph.kind_of(name) in ("function", "class"):
                reached = self._graph.reach({name}, self._follow_definitions) if name not in self._own else set()
                changed = set().union(*(self._graph.uses_of(each).changed for each in self._graph.providers_of(name)))
                uses_withheld = self._graph.kind_of(name) == "function" and reached & self.withheld
                if (
                    changed & self._read_by_scorer_alone - self._target_names
                    or uses_withheld
                    or self._counts_its_use(name)
                ):
                    found.add(name)
        return found

    def _counts_its_use(self, name: str) -> bool:
        """Tell whether a class answers questions, and counts them in an attribute that the scorer reads.

        A copy of such an object would let a candidate ask for free.
        """
        nodes = [each.node for each in self._graph.providers_of(name) if isinstance(each.node, ast.ClassDef)]
        if name in self._own or not nodes:
            return False
        methods = (member for node in nodes for member in node.body if isinstance(member, Function))
        answering = (
            each for each in methods if any(isinstance(node, ast.Return) and node.value for node in ast.walk(each))
        )
        counted = {
            node.target.attr
            for method in answering
            for node in ast.walk(method)
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute)
            if dotted_name(node.target.value) == "self"
        }
        others = (node for each in self._scorer_statements if each.node not in nodes for node in ast.walk(each.node))
        return any(isinstance(node, ast.Attribute) and node.attr in counted for node in others)

    @cached_property
    def _read_by_scorer_alone(self) -> set[str]:
        """The names that are read by code that only the scorer runs. A helper's private cache is not among them."""
        statements = (each for each in self._scorer_statements if not each.full_names & self._own)
        return set().union(*(self._graph.uses_of(each).read for each in statements))

    @cached_property
    def _graders(self) -> set[str]:
        """The functions that the scorer calls with a target's result, unless they call a target or keep state."""
        pending = [(each, frozenset[str]()) for each in self._scorer_statements if each.kind != "variable"]
        seen, found = set(pending), set[str]()
        while pending:
            statement, given = pending.pop()
            for name, parameters in self._list_graded_calls(statement, given):
                for each in self._graph.providers_of(name):
                    if isinstance(each.node, Function) and not each.holds_a_target:
                        found.add(name)
                        tainted = _name_parameters(each.node, parameters)
                        if (each, tainted) not in seen:
                            seen.add((each, tainted))
                            pending.append((each, tainted))
        return {name for name in found if not self._calls_a_target(name) and not self._changes_a_variable(name)}

    def _list_graded_calls(self, statement: Statement, given: frozenset[str]) -> Iterator[tuple[str, list[int | str]]]:
        """Yield each project function that a statement calls with a target's result, and the arguments that hold it."""
        nodes, tainted = list(ast.walk(statement.node)), set(given)

        def resolve(node: ast.AST) -> set[str]:
            head, dot, rest = dotted_name(node).partition(".")
            return set(self._graph.resolve(statement.path, head, dot + rest)) if head else set()

        def holds_a_result(node: ast.AST) -> bool:
            return any(
                (isinstance(inner, ast.Name) and inner.id in tainted)
                or (isinstance(inner, ast.Call) and resolve(inner.func) & self._target_names)
                for inner in ast.walk(node)
            )

        count = -1
        while count != len(tainted):
            count = len(tainted)
            for node in nodes:
                if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.For | ast.comprehension):
                    value = node.iter if isinstance(node, ast.For | ast.comprehension) else node.value
                    if value and holds_a_result(value):
                        tainted |= bound_names(node.targets if isinstance(node, ast.Assign) else [node.target])
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            arguments: list[tuple[int | str, ast.expr]] = [*enumerate(call.args)]
            arguments += [(each.arg or "", each.value) for each in call.keywords]
            if places := [place for place, value in arguments if holds_a_result(value)]:
                yield from ((name, places) for name in resolve(call.func) if self._graph.kind_of(name) == "function")

    def _calls_a_target(self, name: str) -> bool:
        return bool(self._graph.reach({name}, self._follow_definitions) & self._target_names)

    def _changes_a_variable(self, name: str) -> bool:
        reached = (
            each
            for inner in self._graph.reach({name}, self._follow_definitions)
            for each in self._graph.providers_of(inner)
        )
        return any(self._graph.uses_of(each).changed for each in reached if each.kind == "function")

    @staticmethod
    def _follow_definitions(statement: Statement) -> bool:
        """Tell whether a statement's own uses are needed. A variable crosses as its value, so its are not."""
        return statement.kind in ("function", "class") or statement.holds_a_target

    def _list_classes(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if self._graph.kind_of(name) == "class"}

    def _grades_itself(self, name: str) -> bool:
        """Tell whether the scorer only asks a class's instances about themselves, as in `solve().cost()`.

        Such methods are scoring code, so a candidate's subclass must not answer in their place.
        """
        asked = _list_attributes(self._scorer_statements)
        classes = (each.node for each in self._graph.providers_of(name) if isinstance(each.node, ast.ClassDef))
        methods = [each for node in classes for each in node.body if isinstance(each, Function) and each.name in asked]
        nodes = [node for method in methods for node in ast.walk(method)]
        changes_itself = any(root_name(node) == "self" for node in filter(None, map(find_changed_object, nodes)))
        takes_input = any(sum(isinstance(node, ast.arg) for node in ast.walk(each.args)) > 1 for each in methods)
        return bool(methods) and not (changes_itself or takes_input)

    def _is_record(self, name: str) -> bool:
        """Tell whether a class has no methods and holds no data of its own, as an exception or a plain record does."""
        nodes = [each.node for each in self._graph.providers_of(name)]
        members = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
        values = [member.value for member in members if isinstance(member, ast.Assign | ast.AnnAssign) and member.value]
        holds_data = any(isinstance(value, ast.List | ast.Dict | ast.Set | ast.ListComp) for value in values)
        return not holds_data and not any(map(_has_methods, nodes))

    def _list_libraries(self, path: str) -> set[str]:
        return {f"{path}::{name}" for name in self._graph.list_imports(path)}

    def _list_scoring_marks(self, path: str) -> list[Mark]:
        return [mark for mark in self._modules.read(path).marks if mark.kind != "evolve"]

    def _precedes_scorer(self, statement: Statement) -> bool:
        """Tell whether a statement stands above the entry point, and so has surely run by the first call."""
        marks = [mark for mark in self._list_scoring_marks(statement.path) if mark.kind == "main_entrypoint"]
        return all(statement.node.lineno < mark.node.lineno for mark in marks)

    def _takes_no_arguments(self, path: str, id: str) -> bool:
        """Tell whether a target's functions take nothing but `self`. A class counts only if all its methods do."""
        file = self._sources.files[path]
        if not file.document.is_python:
            return False
        try:
            nodes = parse_cached(file.originals[id]).body
        except SyntaxError:
            return False
        members = [member for node in nodes for member in (node.body if isinstance(node, ast.ClassDef) else [node])]
        functions = [member for member in members if isinstance(member, Function)]
        names = {each.arg for function in functions for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        return bool(functions) and names <= {"self", "cls"}


def _write_program(file: TargetFile, original: _CandidateFile, program: Program) -> tuple[bytes, set[str]]:
    """Return the candidate's version of a file with a program in it, and the names that it binds."""
    if any(target.kind == "text" for target in file.targets):  # A block may change where statements start and end.
        document = Document(file.path, file.render(program))
        nodes, edits = parse_document(document).body, original.edits
        found = {node: edits[key] for node in nodes if edits and (key := file.dump(node, document.lines)) in edits}
        return _replace(document, found), bound_names(node for node in nodes if node not in found)
    added = (node for text in program.helpers.get(file.path, ()) for node in parse_cached(text).body)
    return file.render(program, original.document), original.defined | bound_names(added)


def _is_library_call(node: ast.stmt, imports: Mapping[str, str]) -> bool:
    """Tell whether a statement only sets up a library, as `sys.setrecursionlimit(9000)` does."""
    call = node.value if isinstance(node, ast.Expr) else None
    if not (isinstance(call, ast.Call) and root_name(call.func) in imports):
        return False
    return not dotted_name(call.func).endswith(("exit", "sleep"))


def _has_methods(node: ast.stmt) -> bool:
    return isinstance(node, ast.ClassDef) and any(isinstance(member, Function) for member in node.body)


def _wrap(expressions: Iterable[ast.expr]) -> list[ast.stmt]:
    return [ast.Expr(each) for each in expressions]


def _contains(outer: ast.stmt, inner: ast.stmt) -> bool:
    return outer.lineno <= inner.lineno <= (outer.end_lineno or 0)


def _name_parameters(function: Function, places: Iterable[int | str]) -> frozenset[str]:
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    return frozenset(place if isinstance(place, str) else "".join(names[place : place + 1]) for place in places)


def _list_attributes(statements: Iterable[Statement]) -> set[str]:
    """Return the attributes and the names that the statements mention."""
    nodes = (node for each in statements for node in ast.walk(each.node))
    return {getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes}


def _list_strings(statements: Iterable[Statement]) -> set[str]:
    nodes = (node for each in statements for node in ast.walk(each.node))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _load(module: str) -> str:
    return f'__import__("{_RUNTIME}.{module}", fromlist=["*"])'


def _replace(document: Document, replacements: Mapping[ast.stmt, str]) -> bytes:
    """Return a file with each statement replaced by an expression. Every other line keeps its number."""
    lines = [line.encode() for line in document.lines]
    for node, text in sorted(replacements.items(), key=lambda item: (-item[0].lineno, -item[0].col_offset)):
        first, last = span_of(node, document.lines).start, (node.end_lineno or node.lineno) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        lines[first : last + 1] = [before + b"(" + text.encode(), *[b""] * (last - first)]
        lines[first:last] = [line + b"\n" for line in lines[first:last]]
        lines[last] += b")" + after
    return document.apply_edits([(Span(0, len(lines)), b"".join(lines).decode())])
