"""Writes the generated parts of the settings and commands pages. Run it after changing a setting or a command."""

import inspect
import re
from pathlib import Path

import typer

from evolve.cli.app import app
from evolve.cli.flags import format_default
from evolve.config import SECRETS, SETTING_GROUPS, EvolveConfig

REFERENCE = Path(__file__).parents[1] / "reference"
GENERATED_PART = re.compile(r"(<!-- Start of .*? -->\n).*(<!-- End of )", re.DOTALL)
SETTINGS_WITH_FLAGS = EvolveConfig.model_fields.keys() - set(SECRETS)


def table(headings, rows):
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in [headings, *rows])
    head, *body = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def code(text):
    return f"`{text}`" if text else ""


def settings_sections():
    for heading, keys in SETTING_GROUPS.items():
        yield f"## {heading}"
        rows = [(code(key), code(format_default(key)), EvolveConfig.model_fields[key].description) for key in keys]
        yield table(("Setting", "Default", "Meaning"), rows)


def commands_under(group, name):
    """Yield the full name and the object of each command, including those in subgroups."""
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, f"{name} {word}")
        else:
            yield f"{name} {word}", command


def parameter_row(parameter):
    meaning = parameter.help or ""
    if parameter.param_type_name == "argument":
        name = re.sub(r"^\[(.*)]", r"\1", parameter.metavar or parameter.name.upper())
        return code(name), meaning if parameter.required else f"Optional. {meaning}"
    if parameter.default and not parameter.is_flag:
        meaning += f" The default is `{getattr(parameter.default, 'value', parameter.default)}`."
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return code(f"{names} {parameter.metavar}" if parameter.metavar else names), meaning


def is_setting(parameter):
    """Tell a setting's flag from a command's own flag of the same name, such as `evolve init --agent`."""
    return parameter.name in SETTINGS_WITH_FLAGS and (parameter.metavar == "VALUE" or bool(parameter.secondary_opts))


def commands_sections():
    for name, command in commands_under(typer.main.get_command(app), "evolve"):
        yield f"## {name}"
        yield inspect.cleandoc(command.help)
        shown = [parameter for parameter in command.params if not parameter.hidden]
        settings = [parameter for parameter in shown if is_setting(parameter)]
        if own := [parameter for parameter in shown if parameter not in settings]:
            yield table(("Argument or flag", "Meaning"), map(parameter_row, own))
        if len(settings) == len(SETTINGS_WITH_FLAGS):
            yield "It also takes the [settings](settings.md) as flags."
        elif settings:
            flags = ", ".join(sorted(code(parameter.opts[0]) for parameter in settings))
            yield f"It also takes these [settings](settings.md) as flags: {flags}."


def updated_page(path, sections):
    generated = "\n\n".join(sections)
    return GENERATED_PART.sub(lambda found: f"{found[1]}\n{generated}\n\n{found[2]}", path.read_text(encoding="utf-8"))


def updated_pages():
    """Return the text that each generated page should have, by path."""
    pages = {REFERENCE / "settings.md": settings_sections(), REFERENCE / "commands.md": commands_sections()}
    return {path: updated_page(path, sections) for path, sections in pages.items()}


if __name__ == "__main__":
    for path, text in updated_pages().items():
        path.write_text(text, encoding="utf-8")
