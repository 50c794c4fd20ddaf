"""`python main.py --evolve`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from evolve.cli.flags import with_run_flags
from evolve.cli.misplaced import require_no_lost_flag
from evolve.cli.running import run_at_terminal
from evolve.errors import InvalidConfigError
from evolve.layers import Layer
from evolve.workflows.launch import Launch


def evolve_this_script(
    flags: Sequence[str],
    cwd: str,
    arguments: Sequence[str],
    seen: Mapping[tuple[str, int], Mapping[str, Any]],
    entry_point: Callable[..., Any] | None,
) -> int:
    """Evolve the script that is running, and return the exit code."""

    def launch(overrides: Layer) -> Launch:
        main = sys.modules["__main__"]
        if not getattr(main, "__file__", None):
            raise InvalidConfigError("`--evolve` needs a script in a file, so that a sandbox can run it again.")
        name = main.__spec__.name if main.__spec__ else "__main__"
        script = Path(cwd, str(main.__file__)).resolve()
        own_flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        require_no_lost_flag(script, arguments, own_flags)
        return Launch(
            script=script,
            overrides=overrides,
            cwd=Path(cwd),
            module=None if name == "__main__" else name,
            arguments=tuple(arguments),
            seen=seen,
            entry_point=getattr(entry_point, "__name__", None),
        )

    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

    @app.command()
    @with_run_flags
    def evolve(**given: Any) -> None:
        """Evolve the targets of this script. Its own arguments go before --evolve."""
        if given["json"] and not sys.stdout.isatty():
            print()  # The script may have left a line unfinished.
        raise SystemExit(run_at_terminal(launch, Path(cwd), given))

    command = typer.main.get_command(app)
    try:
        command.main(list(flags), prog_name=f"python {Path(sys.argv[0]).name} --evolve")
    except SystemExit as leaving:
        return int(leaving.code or 0)
    return 0
