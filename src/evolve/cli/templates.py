"""`evolve blueprint` and `evolve template`: list, show and copy."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from evolve import plugins
from evolve.cli.terminal import console, reporting, say, text, warn
from evolve.config import DEFAULT_TEAM, EvolveConfig
from evolve.config_sources import read_settings_text
from evolve.errors import InvalidConfigError
from evolve.proposers.team import templates
from evolve.scorers import blueprints
from evolve.toml_files import Registry


def add_to(app: typer.Typer) -> None:
    _add(
        app,
        blueprints.REGISTRY,
        about="How kinds of task are scored and searched.",
        columns={"Scored by": lambda each: ", ".join(each.evaluators), "Finds": lambda each: each.description},
        first="algorithm_optimization",
        use="evolve optimize FILE::FUNCTION --blueprint",
        check=_require_a_strategy,
    )
    _add(
        app,
        templates.REGISTRY,
        about="Teams of roles that propose together.",
        columns={"Pattern": lambda each: each.pattern, "Team": lambda each: each.description},
        first=DEFAULT_TEAM,
        use="evolve run SCRIPT --team",
    )


def _add(
    app: typer.Typer,
    registry: Registry[Any],
    *,
    about: str,
    columns: Mapping[str, Callable[[Any], str]],
    first: str,
    use: str,
    check: Callable[[Any, Path], None] = lambda read, file: None,
) -> None:
    """`first` is the one that `new` copies by default, and `use` the command that takes the copy.

    `check` raises what a run would, of a file that reads well.
    """
    commands = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=about)
    app.add_typer(commands, name=registry.command)

    @commands.command("list", help=f"List the {registry.noun}s that ship, and those of plugins.")
    def list_() -> None:
        table = Table("Name", *columns, box=None, pad_edge=False, header_style="dim")
        found, problems = registry.listed()
        for name, each in found.items():
            table.add_row(name, *(text(cell(each)) for cell in columns.values()))
        console(sys.stdout).print(table, soft_wrap=False)
        for problem in problems:
            warn(problem)

    @commands.command(help=f"Check a {registry.noun}, and print it.")
    def show(name: Annotated[str, typer.Argument(help="A name from the list, or a file.")]) -> None:
        with reporting():
            check(registry.read(file := registry.find(name, Path.cwd())), file)
            if warning := registry.passed_over(name, Path.cwd()):
                warn(warning)
            say(read_settings_text(file).rstrip())

    @commands.command(help=f"Write a {registry.noun} of your own, to edit.")
    def new(
        name: Annotated[Path, typer.Argument(help="The file to write. It gets the ending .toml.")],
        start: Annotated[str, typer.Option("--from", metavar="NAME", help="The one to copy.")] = first,
    ) -> None:
        with reporting():
            check(registry.read(source := registry.find(start, Path.cwd())), source)
            if plugins.plain_name(stem := str(name).removesuffix(".toml")) in registry.available():
                raise InvalidConfigError(
                    f'"{stem}" already names a {registry.noun}, which would be used in place of yours.\n'
                    f"Choose another name, as in: evolve {registry.command} new my_{stem} --from {stem}"
                )
            file = _write_copy(source, name)
            say(f"Wrote {file}. To use it: {use} {file}")


def _require_a_strategy(blueprint: blueprints.Blueprint, file: Path) -> None:
    from evolve.database.strategies import STRATEGIES

    name = blueprint.strategy or EvolveConfig.model_fields["strategy"].default
    try:
        if name in STRATEGIES:  # Showing a file imports none of the code that it names.
            plugins.build("strategy", STRATEGIES[name], **blueprint.strategy_config or {})
    except InvalidConfigError as error:
        raise InvalidConfigError(f"{file.name}: {error}") from error


def _write_copy(source: Path, name: Path) -> Path:
    """It never replaces a file."""
    file = name if name.suffix == ".toml" else Path(f"{name}.toml")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as copy:
            copy.write(source.read_bytes())
    except OSError as error:
        raise InvalidConfigError(f"{file} cannot be written: {error.strerror}. Choose another name.") from error
    return file
