import os

import pytest
from people import SCRIPT, script

from evolve.errors import EvolveError
from evolve.source.patch import apply_program, render_patch
from evolve.source.splice import splice

REPLY = "import math\ndef root():\n    return math.sqrt(49)\ndef answer():\n    return root()"


def winner(user, code=REPLY):
    sources = user.load()[1].sources
    return sources, splice(sources, sources.original("0"), code)


@pytest.mark.parametrize("ending, last", [("\n", "\n"), ("\r\n", "\r\n"), ("\n", "")])
def test_git_applies_the_patch_from_a_project_inside_a_repository(user, ending, last):
    path = "a földer/lib.py"
    user.write(ending.join(["from evolve import evolve", "@evolve()", "def answer():", "    return 1"]) + last, path)
    user.write(script("PATH = 'lib.py'"))
    sources, program = winner(user)
    (user.folder.parent / "p").write_bytes(render_patch(sources, program))
    user.types("git", "init", "-q", "..")
    user.types("git", "apply", "../p")
    assert user.read(path) == sources.texts(program)[path]


def test_apply_keeps_other_edits_and_can_be_repeated(user):
    sources, program = winner(user)

    def edited(text):
        return "# note\n" + text.replace('mark")', 'mark", iterations=9)').replace("- 7", "- 8")

    user.write(edited(SCRIPT))
    (user.folder / "main.py").chmod(0o755)
    assert apply_program(sources, program, user.folder) == ["main.py"]
    assert user.read() == edited(sources.texts(program)["main.py"])
    assert (user.folder / "main.py").stat().st_mode & 0o777 == 0o755
    assert apply_program(sources, program, user.folder) == []


@pytest.mark.parametrize(
    "now, named",
    [
        (SCRIPT.replace("return 1", "return 2"), "main.py::answer has changed"),
        (SCRIPT.replace("def answer", "def renamed"), "named answer"),
        (SCRIPT + "root = 1\n", "`root`"),
        (SCRIPT + "(", "not valid Python"),
    ],
)
def test_apply_refuses_what_no_longer_fits(user, now, named):
    sources, program = winner(user)
    user.write(now)
    with pytest.raises(EvolveError, match=named):
        apply_program(sources, program, user.folder)
    assert user.read() == now


def test_apply_changes_all_files_or_none(user):
    user.write("from evolve import evolve\n@evolve()\ndef other():\n    return 1\n", "zed.py")
    user.write(before := "import zed\n" + SCRIPT)
    sources, program = winner(user, "def answer():\n    return 2\ndef other():\n    return 2")
    (user.folder / "zed.py").unlink()
    with pytest.raises(EvolveError, match=r"zed\.py"):
        apply_program(sources, program, user.folder)
    assert user.read() == before


@pytest.mark.parametrize(
    "had, has, uses, named",
    [
        ("SCALE = 7\n", "", "SCALE", "`SCALE`"),
        ("import math\n", "", "math.pi", "`math`"),
        ("from math import *\n", "", "pi", "`pi`"),
        ("K = 7\ndef get():\n    return K\n", "def get():\n    return K\n", "get()", "`K`"),
        ("class A:\n    size = 7\n", "class A:\n    pass\n", "A.size", "`A.size`"),
    ],
)
def test_apply_refuses_a_program_that_needs_a_removed_name(user, had, has, uses, named):
    user.write(had + SCRIPT)
    sources, program = winner(user, f"def root():\n    return {uses}\ndef answer():\n    return root()")
    user.write(has + SCRIPT)
    with pytest.raises(EvolveError, match=named):
        apply_program(sources, program, user.folder)
    assert user.read() == has + SCRIPT


def test_apply_keeps_symbolic_and_hard_links(user):
    sources, program = winner(user)
    file, real, other = (user.folder / name for name in ("main.py", "real.py", "other.py"))
    file.rename(real)
    file.symlink_to("real.py")
    os.link(real, other)
    apply_program(sources, program, user.folder)
    assert file.is_symlink() and real.samefile(other) and user.read("other.py") == sources.texts(program)["main.py"]
    assert sorted(os.listdir(user.folder)) == ["main.py", "other.py", "real.py"]


def test_apply_keeps_the_owner(user):
    sources, program = winner(user)
    file, groups = user.folder / "main.py", set(os.getgroups()) - {os.getegid()}
    if os.geteuid() and not groups:
        pytest.skip("This user cannot give a file another owner or group.")
    owner = (os.geteuid(), min(groups)) if os.geteuid() else (1234, 5678)
    os.chown(file, *owner)
    os.utime(file, (1, 1))
    apply_program(sources, program, user.folder)
    assert (file.stat().st_uid, file.stat().st_gid) == owner and file.stat().st_mtime > 1
