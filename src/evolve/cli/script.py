"""`python main.py --evolve`: evolve the script that is running."""

import ast
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from evolve.cli.flags import with_run_flags
from evolve.cli.garbage_collection import collect_less_often
from evolve.cli.help import HELP_STYLE, GroupedFlags
from evolve.cli.run import run_at_terminal
from evolve.config_sources import Layer, find_project_root
from evolve.errors import InvalidConfigError
from evolve.runner.request import RunRequest

_FLAG_LIBRARIES = {"absl", "cyclopts", "defopt", "fire", "jsonargparse", "pydantic_settings", "simple_parsing"}
_FLAG_LIBRARIES |= {"tap", "transformers", "typer", "tyro"}
"""Libraries that make a flag from the name of a parameter or a field."""


def evolve_this_script(
    flags: Sequence[str],
    cwd: str,
    arguments: Sequence[str],
    seen: Mapping[tuple[str, int], Mapping[str, Any]],
    entry_point: Callable[..., Any] | None,
) -> int:
    """Evolve the script that is running, and return the exit code."""

    def build_request(overrides: Layer) -> RunRequest:
        main = sys.modules["__main__"]
        if not getattr(main, "__file__", None):
            raise InvalidConfigError("`--evolve` needs a script in a file, so that a sandbox can run it again.")
        name = main.__spec__.name if main.__spec__ else "__main__"
        script = Path(cwd, str(main.__file__)).resolve()
        own_flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        require_no_lost_flag(script, arguments, own_flags)
        return RunRequest(
            script=script,
            overrides=overrides,
            cwd=Path(cwd),
            module=None if name == "__main__" else name,
            arguments=tuple(arguments),
            seen=seen,
            entry_point=getattr(entry_point, "__name__", None),
        )

    collect_less_often()
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

    @app.command(cls=GroupedFlags, context_settings=HELP_STYLE["context_settings"])
    @with_run_flags
    def evolve(**given: Any) -> None:
        """Evolve the targets of this script. Its own arguments go before --evolve."""
        if given["json"] and not sys.stdout.isatty():
            print()  # The script may have left a line unfinished.
        raise SystemExit(run_at_terminal(build_request, Path(cwd), given))

    command = typer.main.get_command(app)
    try:
        command.main(list(flags), prog_name=f"python {Path(sys.argv[0]).name} --evolve")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    return 0


def require_no_lost_flag(script: Path, arguments: Sequence[str], own_flags: Collection[str]) -> None:
    """Raise `InvalidConfigError` if one of Evolve's flags was given to a script that does not read it.

    A flag before `--evolve` goes to the script. A budget in that place would be ignored without this check.
    """
    given = (argument.partition("=")[0] for argument in arguments)
    suspects = [flag for flag in given if flag.replace("_", "-") in own_flags]
    if not suspects:
        return
    code = dict(_parse_project_code(script))
    if any(getattr(node, "attr", "") == "parse_args" for node in code.get(script, ())):
        return  # `parse_args` refuses unknown flags itself. A call in another module may never run.
    nodes = [node for module in code.values() for node in module]
    for flag in suspects:
        if not _is_read(flag, nodes):
            raise InvalidConfigError(
                f"{flag} stands before --evolve, so it goes to {script.name}, which does not read it. "
                f"Nothing was spent.\nPut Evolve's flags after --evolve. If the script does read this one, run: "
                f"evolve run {script.name} -- {flag} ..."
            )


def _is_read(flag: str, nodes: Sequence[ast.AST]) -> bool:
    """Guess from the syntax nodes of a script whether it reads a flag."""
    name = flag.removeprefix("--").replace("-", "_")
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    imported = {module.partition(".")[0] for module in imported}
    if "docopt" in imported:
        return any(flag in text for text in texts)
    if any(text.rstrip("=") == flag or flag in text.split("/") for text in texts):
        return True
    if "getopt" in imported:
        return any(text.rstrip("=") == flag.removeprefix("--") for text in texts)
    names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names |= {getattr(node.target, "id", "") for node in nodes if isinstance(node, ast.AnnAssign)}
    derives_flags = bool(imported & _FLAG_LIBRARIES) or any(map(_adds_a_computed_flag, nodes))
    return derives_flags and (name in names or name in texts)


def _adds_a_computed_flag(node: ast.AST) -> bool:
    """Return whether a node calls `add_argument` with a name that is not a literal."""
    if not isinstance(node, ast.Call) or getattr(node.func, "attr", "") != "add_argument":
        return False
    return not all(isinstance(argument, ast.Constant) for argument in node.args)


def _parse_project_code(script: Path) -> Iterator[tuple[Path, list[ast.AST]]]:
    """Yield the script and each project module that it has imported, with their syntax nodes.

    The `__main__` blocks of imported modules are left out, because they do not run.
    """
    root, evolve = find_project_root(script.parent), Path(__file__).parents[1]
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values())
    for file in {script, *(Path(file).resolve() for file in loaded if isinstance(file, str))}:
        if file.is_relative_to(root) and "site-packages" not in file.parts and not file.is_relative_to(evolve):
            with suppress(OSError, SyntaxError, ValueError):
                tree = ast.parse(file.read_bytes())
                tree.body = [node for node in tree.body if file == script or not _is_main_block(node)]
                yield file, list(ast.walk(tree))


def _is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
