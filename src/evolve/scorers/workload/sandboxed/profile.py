"""Profiles the command or the tests, to find the functions in which the time goes."""

import ast
import marshal
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.messages import FunctionTarget, RefusalError, ScoringRequest
from evolve.scorers.function.sandboxed.pytest_runner import SuiteRunner
from evolve.scorers.workload.sandboxed import sampler
from evolve.scorers.workload.sandboxed.command import list_startup_folders, run_command
from evolve.scorers.workload.sandboxed.messages import Profile, ProfiledFunction
from evolve.scorers.workload.sandboxed.sampler import Stack
from evolve.source.names import Function

_ENOUGH_SECONDS, _REPEATING_SECONDS, _LEAST_SECONDS = 1.0, 3.0, 0.1
"""A quick command is run again until the project's code has had enough samples, or the time for that is up."""
_MOST_CALLERS, _LEAST_CALLER_SHARE = 2, 0.25
_TEST = re.compile(r"(^|/)(tests?/|test_|conftest\.py$)|_test\.py$")

_Weights = Mapping[Stack, float]


def profile_program(request: ScoringRequest) -> Profile:
    """Profile the command, or else the tests. Raises `RefusalError` if the command fails."""
    began, samples = time.monotonic(), defaultdict[Stack, float](float)
    _run_profiled(request, samples)
    with suppress(RefusalError):  # A command need not work a second time in one folder.
        while (
            request.workload and _sum_work(samples) < _ENOUGH_SECONDS and time.monotonic() - began < _REPEATING_SECONDS
        ):
            _run_profiled(request, samples)
    counts = defaultdict[Stack, float](float)
    if _sum_work(samples) < _LEAST_SECONDS or not _rank(request.targets, _drop_set_up(samples)):
        with suppress(RefusalError):
            _run_profiled(request, counts, counts_lines=True)
    counted = _rank(request.targets, _drop_set_up(counts))
    # A program may do all its work while it is imported.
    functions = counted or _rank(request.targets, _drop_set_up(samples)) or _rank(request.targets, samples)
    return Profile(
        functions=functions,
        counts_lines=bool(counted),
        installed_copy="" if functions else _find_installed_copy(request.targets, samples),
    )


def _run_profiled(request: ScoringRequest, weights: dict[Stack, float], *, counts_lines: bool = False) -> None:
    """Run the program once under the sampler, and add to `weights`."""
    folder = Path(tempfile.mkdtemp())
    shutil.copyfile(sampler.__file__, folder / "sitecustomize.py")
    paths = [*list_startup_folders()[:1], str(folder), os.environ.get("PYTHONPATH", "")]
    variables = {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, os.pathsep.join(paths).split(os.pathsep)))),
        sampler.ROOT: os.getcwd(),
        sampler.COUNTS_LINES: "1" if counts_lines else "",
    }
    with patch.dict(os.environ, variables):
        if request.workload:
            run_command(request, {"PYTHONDONTWRITEBYTECODE": ""})
        else:
            SuiteRunner(request).run_tests()
    for path in folder.glob("*.stacks"):
        with path.open("rb") as file, suppress(EOFError, ValueError):  # A process may end in the middle of a record.
            while True:
                for stack, weight in marshal.load(file).items():
                    weights[stack] += weight


def _sum_work(weights: _Weights) -> float:
    return sum(_drop_set_up(weights).values())


def _drop_set_up(weights: _Weights) -> _Weights:
    """Return the stacks of the project's code, without those of imports and of values that are made on first use."""
    return {
        stack: weight
        for stack, weight in weights.items()
        if stack[2] and not stack[0] and not any(line in _find_set_up_lines(path) for path, line in stack[2])
    }


@cache
def _find_set_up_lines(path: str) -> frozenset[int]:
    """Return the lines of cached functions without parameters, and those that fill an empty module variable."""
    try:
        functions = outline.find_functions(Path(path).read_bytes()).values()
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    nodes = [node for function in functions for node in _find_set_up(function)]
    return frozenset(line for node in nodes for line in range(node.lineno, (node.end_lineno or 0) + 1))


def _find_set_up(function: Function) -> Iterator[ast.stmt]:
    if not _takes_arguments(function) and any("cache" in ast.unparse(each) for each in function.decorator_list):
        yield function
    nodes = list(ast.walk(function))
    variables = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)} - variables
    for node in nodes:
        match node:
            case ast.If(
                ast.UnaryOp(ast.Not(), ast.Name(name)) | ast.Compare(ast.Name(name), [ast.Is()], [ast.Constant(None)])
            ) if name not in local and any(name in outline.find_names(each) for each in node.body):
                yield from node.body


def _rank(targets: Sequence[FunctionTarget], weights: _Weights) -> tuple[ProfiledFunction, ...]:
    """Charge each stack to the innermost target in it, and return the targets that got any, the slowest first."""
    seen = {path for stack in weights for path, _ in stack[2]}
    sources = {path: Path(path).read_bytes() for path in seen & {target.path for target in targets}}
    definitions = {path: outline.find_functions(source) for path, source in sources.items()}
    nodes = {each: definitions[each.path][each.name] for each in targets if each.name in definitions.get(each.path, ())}
    owners = {(target.path, line): target for target, node in nodes.items() for line in outline.lines_of(node)}
    own = defaultdict[FunctionTarget, float](float)
    callers = defaultdict[FunctionTarget, dict[FunctionTarget, float]](lambda: defaultdict(float))
    for (_, _, lines), weight in weights.items():
        if chain := list(dict.fromkeys(owners[line] for line in lines if line in owners)):
            own[chain[0]] += weight
            for caller in chain[1:2]:
                callers[chain[0]][caller] += weight
    # What tests do by themselves is no part of the program.
    counted = (weight for stack, weight in weights.items() if not all(_TEST.search(path) for path, _ in stack[2]))
    total = max(sum(counted), sum(own.values()))
    return tuple(
        ProfiledFunction(
            target=target,
            share=own[target] / total,
            takes_arguments=_takes_arguments(nodes[target]),
            callers=tuple(
                caller
                for caller in sorted(callers[target], key=callers[target].__getitem__, reverse=True)[:_MOST_CALLERS]
                if callers[target][caller] >= _LEAST_CALLER_SHARE * own[target] and _takes_arguments(nodes[caller])
            ),
        )
        for target in sorted(own, key=own.__getitem__, reverse=True)
        if own[target]
    )


def _find_installed_copy(targets: Sequence[FunctionTarget], weights: _Weights) -> str:
    paths = {f"/{target.path}" for target in targets}
    names = {file: file.partition("site-packages")[2] for _, file, _ in weights if file}
    return min((file for file, name in names.items() if any(path.endswith(name) for path in paths)), default="")


def _takes_arguments(function: Function) -> bool:
    arguments = function.args
    return any((arguments.posonlyargs, arguments.args, arguments.kwonlyargs, arguments.vararg, arguments.kwarg))
