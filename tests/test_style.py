"""The rules of CONTRIBUTING.md that no linter holds."""

import ast
import re
from collections import Counter

from manual import ROOT

SOURCE = ROOT / "src" / "evolve"


def trees():
    return {file: ast.parse(file.read_bytes()) for file in SOURCE.rglob("*.py")}


def test_a_class_name_has_one_meaning_and_no_text_is_multiplied_by_a_condition():
    found = trees()
    names = Counter(node.name for tree in found.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
    products = (
        (file.name, node.lineno)
        for file, tree in found.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if isinstance(node.left, ast.Constant | ast.JoinedStr | ast.List | ast.Tuple)
        if isinstance(node.right, ast.Compare) or ast.unparse(node.right).startswith(("bool(", "not "))
    )
    assert list(products) == []


def test_every_file_that_the_contributing_page_names_exists():
    paths = [file.as_posix() for file in SOURCE.rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:py|js))`", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8"))
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_a_name_has_one_meaning_in_the_scripts_of_the_page():
    """They share one scope, in which a later function replaces an earlier one without an error."""
    scripts = (file.read_text(encoding="utf-8") for file in SOURCE.glob("integrations/server/dashboard/static/*.js"))
    names = Counter(re.findall(r"^(?:async )?(?:function|const|class|let) (\w+)", "\n".join(scripts), re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
