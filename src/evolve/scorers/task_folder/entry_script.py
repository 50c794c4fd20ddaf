"""Writes the script whose entry point runs a task's evaluator."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from evolve.scorers.task_folder.sandboxed.task import TaskSpec
from evolve.source.document import is_python
from evolve.source.imports import Module, Modules
from evolve.source.names import bound_names

STAGES = ("evaluate_stage1", "evaluate_stage2", "evaluate_stage3")
_SCRIPT = '''\
"""Scores the program with the task's own evaluator."""

from pathlib import Path

from evolve import holdout, main_entrypoint
from evolve.scorers.task_folder.sandboxed.main import score
from evolve.scorers.task_folder.sandboxed.task import TaskSpec

ROOT = Path(__file__).parent.parent
TASK = {task!a}


@main_entrypoint
def main():
    if False:  # These are loaded by their paths. Naming them here puts them on the scorer's side of the separation.
{uses}        pass
    return score(TASK, ROOT)
'''
_HOLDOUT = '\n\n@holdout\ndef test_mode():\n    return score(TASK, ROOT, "test")\n'


def write_entry_script(task: TaskSpec, modules: Modules, beside: Iterable[str]) -> str:
    """Return the script's text. `beside` lists the files of the evaluator's folder, which a shell script may run."""
    lines = []
    for path, names in _list_used_names(task, modules, beside).items():
        if (module := PurePosixPath(path).stem).isidentifier():
            lines += [f"import {module}", *(f"{module}.{name}" for name in sorted(names))]
    script = _SCRIPT.format(task=task, uses="".join(f"        {line}\n" for line in lines))
    return script + _HOLDOUT if task.takes_mode else script


def _list_used_names(task: TaskSpec, modules: Modules, beside: Iterable[str]) -> dict[str, set[str]]:
    """Return the evaluator's names that are called, and the program's names that its code mentions, by file."""
    if is_python(task.evaluator):
        scoring = modules.find_reachable(task.evaluator)
        used = {task.evaluator: bound_names(scoring[0].tree.body) & {"evaluate", *STAGES}}
    else:
        scoring = list(filter(None, map(modules.readable, filter(is_python, beside))))
        used = {module.path: _list_own_names(module) for module in scoring}
    if is_python(task.program):
        words = {word for module in scoring if module.path != task.program for word in _list_looked_up_words(module)}
        used[task.program] = words & _list_own_names(modules.read(task.program))
    return used


def _list_own_names(module: Module) -> set[str]:
    return bound_names(module.tree.body) - module.imported - {"*"}


def _list_looked_up_words(module: Module) -> Iterator[str]:
    """Yield the words by which a module may look something up in a program that it has loaded."""
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from [node.value, *re.findall(r"\.(\w+)", node.value)]
