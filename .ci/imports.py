"""Tries imports in the environment under test, and prints as JSON those that failed, and why.

It is given modules of Evolve, and distributions. Of the latter it imports each package, and each name that Evolve
takes from one, even inside a function.
"""

import ast
import json
import os
import sys
from importlib.metadata import files
from pathlib import Path

import evolve

SOURCE = Path(evolve.__file__).parent


def find_packages(distributions):
    """By their files, since Python 3.10's `packages_distributions` misses most."""
    tops = {file.parts[0].removesuffix(".py") for name in distributions for file in files(name) if file.suffix == ".py"}
    return {top for top in tops if top.isidentifier() and not top.startswith("_")}


def find_statements(file, packages):
    source = file.read_text(encoding="utf-8")
    if not any(package in source for package in packages):
        return
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            if packages & {name.partition(".")[0] for name in names}:
                yield ast.unparse(node)


def find_failures(modules, packages):
    statements = {f"import {name}" for name in (*modules, *packages)}
    for file in SOURCE.rglob("*.py"):
        statements.update(find_statements(file, packages))
    for statement in sorted(statements):
        try:
            exec(statement, {})
        except Exception as error:
            yield statement, f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or importing LiteLLM downloads a list of prices.
    modules, distributions = map(json.loads, sys.argv[1:])
    print(json.dumps(dict(find_failures(modules, find_packages(distributions)))))
