"""`evolve blueprint` and `evolve template`: list, show and copy."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from evolve import plugins
from evolve.cli.terminal import exit_on_error, make_console, say, to_safe_text, warn
from evolve.config import DEFAULT_TEAM
from evolve.config_sources import read_settings_text
from evolve.errors import InvalidConfigError
from evolve.proposers.team import templates
from evolve.scorers import blueprints
from evolve.toml_files import Registry


def build_groups() -> dict[str, typer.Typer]:
    """Build the command groups `blueprint` and `template`, and return them by name."""
    blueprint_group = _build_group(
        blueprints.REGISTRY,
        about="List, show or copy blueprints, which say how a kind of task is scored and searched.",
        columns={"Scored by": lambda each: ", ".join(each.evaluators), "Finds": lambda each: each.description},
        first="algorithm_optimization",
        use="evolve optimize FILE::FUNCTION --blueprint",
        check=_check_strategy,
    )
    template_group = _build_group(
        templates.REGISTRY,
        about="List, show or copy team templates, whose roles propose candidates together.",
        columns={"Pattern": lambda each: each.pattern, "Team": lambda each: each.description},
        first=DEFAULT_TEAM,
        use="evolve run SCRIPT --team",
    )
    return {blueprints.REGISTRY.command: blueprint_group, templates.REGISTRY.command: template_group}


def _build_group(
    registry: Registry[Any],
    *,
    about: str,
    columns: Mapping[str, Callable[[Any], str]],
    first: str,
    use: str,
    check: Callable[[Any, Path], None] = lambda read, file: None,
) -> typer.Typer:
    """Build the commands `list`, `show` and `new` for one registry.

    `first` is the name that `new` copies by default, and `use` is the command that accepts the copy. `check` raises the
    errors that a run would find in a file that parses.
    """
    commands = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=about)

    @commands.command("list", help=f"List the built-in {registry.noun}s and those of plugins.")
    def list_() -> None:
        table = Table("Name", *columns, box=None, pad_edge=False, header_style="dim")
        found, problems = registry.listed()
        for name, each in found.items():
            table.add_row(name, *(to_safe_text(cell(each)) for cell in columns.values()))
        make_console(sys.stdout).print(table, soft_wrap=False)
        for problem in problems:
            warn(problem)

    @commands.command(help=f"Check a {registry.noun}, and print it.")
    def show(name: Annotated[str, typer.Argument(help="A name from the list, or a file.")]) -> None:
        with exit_on_error():
            check(registry.read(file := registry.find(name, Path.cwd())), file)
            if warning := registry.describe_shadowing(name, Path.cwd()):
                warn(warning)
            say(read_settings_text(file).rstrip())

    @commands.command(help=f"Copy a {registry.noun} to a file that you can edit.")
    def new(
        name: Annotated[Path, typer.Argument(help="The file to write. It gets the ending .toml.")],
        start: Annotated[str, typer.Option("--from", metavar="NAME", help="Copy the one with this name.")] = first,
    ) -> None:
        with exit_on_error():
            check(registry.read(source := registry.find(start, Path.cwd())), source)
            if plugins.normalize_name(stem := str(name).removesuffix(".toml")) in registry.available():
                raise InvalidConfigError(
                    f'"{stem}" already names a {registry.noun}, which would be used in place of yours.\n'
                    f"Choose another name, as in: evolve {registry.command} new my_{stem} --from {stem}"
                )
            file = _write_copy(source, name)
            say(f"Wrote {file}. To use it: {use} {file}")

    return commands


def _check_strategy(blueprint: blueprints.Blueprint, file: Path) -> None:
    """Raise `InvalidConfigError` if a built-in strategy refuses the blueprint's `strategy_config`."""
    from evolve.database.strategies import STRATEGIES

    name = blueprint.strategy or "weighted"
    try:
        if name in STRATEGIES:  # Showing a file must not import code that it names.
            plugins.build("strategy", STRATEGIES[name], **blueprint.strategy_config or {})
    except InvalidConfigError as error:
        raise InvalidConfigError(f"{file.name}: {error}") from error


def _write_copy(source: Path, name: Path) -> Path:
    """Copy a file to `name`, with the ending `.toml`, and return the new path. No file is ever replaced."""
    file = name if name.suffix == ".toml" else Path(f"{name}.toml")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as copy:
            copy.write(source.read_bytes())
    except OSError as error:
        raise InvalidConfigError(f"{file} cannot be written: {error.strerror}. Choose another name.") from error
    return file
