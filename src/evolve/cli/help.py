"""The layout of `--help`: plain text, with flags and commands under headings.

Typer draws headings only in its boxed layout, which is slow to import and hard to search or paste. These classes read
the same `rich_help_panel` argument, and print it as a plain heading.
"""

from typing import Any

from typer.core import TyperCommand, TyperGroup

HELP_STYLE: dict[str, Any] = {"rich_markup_mode": None, "context_settings": {"max_content_width": 100}}
"""The keywords that give a `typer.Typer` plain help of at most 100 columns."""


class GroupedFlags(TyperCommand):
    """A command whose help lists the common flags first, and then the others under their headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments and the flags. A flag that has no heading is a common one."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Common options": []}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                default = "Arguments" if parameter.param_type_name == "argument" else "Common options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or default, []).append(row)
        _write_sections(formatter, sections)


class GroupedCommands(TyperGroup):
    """A group whose help lists its commands under their headings."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each command's name with the first paragraph of its description."""
        sections: dict[str, list[tuple[str, str]]] = {}
        width = max(map(len, self.commands))
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            sections.setdefault(heading, []).append((name.ljust(width), (command.help or "").partition("\n\n")[0]))
        _write_sections(formatter, sections)


def _write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=26)
