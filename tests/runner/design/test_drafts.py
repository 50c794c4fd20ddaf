import asyncio

import pytest

from evolve.errors import RejectedError
from evolve.program import Target
from evolve.runner.design.mutants import make_mutants
from evolve.runner.design.script_file import Draft, comment_out
from evolve.source.document import Document
from evolve.source.project import Sources
from evolve.source.target_file import TargetFile

DRAFT = """\
from evolve import check, evolve, holdout, main_entrypoint
@check
def fine(): ...
@holdout
def unseen(): ...
@main_entrypoint
def main(): ...
"""


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (DRAFT.replace("@main_entrypoint", ""), "exactly one"),
        (DRAFT.replace("@check", ""), "@check"),
        (DRAFT.replace("@holdout", ""), "@holdout"),
        (DRAFT + "def f(): ...", "its own f"),
        (DRAFT + "@evolve(network=True)\ndef g(): ...", "@evolve"),
        (DRAFT.replace("@main_entrypoint", "@main_entrypoint(**{'network': True})"), "may not set"),
    ],
)
def test_an_unusable_draft_is_refused_with_the_reason(code, why):
    with pytest.raises(RejectedError, match=why):
        Draft(code).require_complete(["f"])


def test_any_goal_and_any_reason_stay_text():
    goal = 'a "b" \\ \n\u2028 😀'
    draft = Draft('"""Doc."""\nfrom __future__ import annotations\n' + DRAFT.replace("def main", "async def main"))
    script = comment_out("a\rb()\0\fc()") + draft.script({"goal": goal}, "src")
    assert repr(goal) in script and "asyncio.run(main())" in script and compile(script, "draft.py", "exec")


@pytest.mark.parametrize(
    ("code", "name", "kind", "use", "versions"),
    [
        ("def f():\n    return [1, 2]", "f", "function", "f()", 2),
        ("def f():\n    return {'a': ('bc', True)}", "f", "function", "f()", 2),
        ("async def f():\n    return 0.5", "f", "function", "asyncio.run(f())", 2),
        ("def f():\n    yield 1", "f", "function", "list(f())", 1),
        ("def f(a):\n    a.append(1)", "f", "function", "(f(a := []), a)", 1),
        ("class A:\n\t@staticmethod\n\tdef f():\n\t\treturn 0", "A.f", "function", "A.f()", 2),
        ("class A:\n  def __init__(s):\n    s.x = 1\n  def f(s):\n    return s.x", "A", "class", "A().f()", 2),
        ("PROMPT = 'Be brief.'", "PROMPT", "constant", "PROMPT", 1),
    ],
)
def test_each_broken_version_runs_and_differs(code, name, kind, use, versions):
    target = Target(path="a.py", name=name, kind=kind)
    sources = Sources([TargetFile(Document("a.py", code.encode()), [target])])

    def used(program):
        exec(sources.files["a.py"].render(program), names := {"asyncio": asyncio})
        return eval(use, names)

    original = sources.original("r.0")
    results = [used(broken.program) for broken in make_mutants(sources, original, target)]
    assert len(results) == versions and used(original) not in results
