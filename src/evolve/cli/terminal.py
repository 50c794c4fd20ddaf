"""Print to the terminal. Text from users and models is never read as markup or as a control sequence."""

import getpass
import logging
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.text import Text

from evolve.errors import ConfigurationError, EvolveError
from evolve.ranking import merge_ties

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_NO_GAIN, EXIT_INTERRUPTED = 1, 2, 3, 130

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def make_console(stream: TextIO) -> Console:
    """Make a Rich console that prints text as it is, with no markup, emoji or highlighting."""
    return Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)


def to_safe_text(value: str, style: str = "") -> Text:
    """Make a string safe to print. Control characters, and those that the terminal cannot encode, become escapes."""
    shown = _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), value.replace("\r\n", "\n"))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(shown.encode(encoding, "backslashreplace").decode(encoding), style)


def say(message: str, style: str = "") -> None:
    """Print a message on standard output."""
    make_console(sys.stdout).print(to_safe_text(message, style))


def warn(message: str) -> None:
    """Print a warning on standard error."""
    make_console(sys.stderr).print(to_safe_text(message, "yellow"))


def format_number(value: float, beside: Iterable[float | None] = ()) -> str:
    """Format an integer in full, and any other number with at least six significant digits.

    It gets more if that tells apart the numbers that it is shown `beside`, unless they differ only by rounding.
    """
    if isinstance(value, int):
        return str(value)
    shown = [number for number in {value, *beside} if number is not None and abs(number) <= sys.float_info.max]
    wanted = len(set(merge_ties(shown).values()))
    digits = next((each for each in range(6, 17) if len({f"{number:.{each}g}" for number in shown}) >= wanted), 17)
    whole_digits = len(f"{abs(value):.0f}") if abs(value) < 1e15 else 0
    return f"{value + 0.0:.{max(digits, whole_digits)}g}"  # The sum has no negative zero.


def format_row(values: Sequence[float | None], missing: str = "") -> list[str]:
    """Format numbers that are shown together, with enough digits to tell them apart."""
    return [missing if value is None else format_number(value, values) for value in values]


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever suits its length."""
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{seconds:.1f} s"
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes / 60:.1f} h"


def get_user_name() -> str:
    """Return the name of the user who runs this process, or an empty string if there is none."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have none.
        return ""


class TextHandler(logging.Handler):
    """A logging handler that prints each record on standard error, coloured by its level."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one record."""
        style = "dim"
        if record.levelno >= logging.WARNING:
            style = "yellow" if record.levelno == logging.WARNING else "red"
        with suppress(OSError, SystemExit):  # The output has been closed.
            make_console(sys.stderr).print(to_safe_text(self.format(record), style))


def confirm(statement: str) -> bool:
    """Say what is about to happen, and return whether the user agrees. Without a terminal, the answer is yes."""
    output = make_console(sys.stderr)
    output.print(to_safe_text(statement))
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return True
    output.print("Go ahead? If not, candidates run on this machine. [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def report_error(error: BaseException, *, verbose: bool = False) -> int:
    """Print an error, and return its exit code. An unexpected error is always printed with its traceback."""
    output = make_console(sys.stderr)
    if verbose or not isinstance(error, EvolveError):
        hide_causes = isinstance(error, EvolveError)  # A provider's error may quote the key.
        output.print(to_safe_text("".join(traceback.format_exception(error, chain=not hide_causes)).rstrip(), "dim"))
    output.print(
        Text("Error: ", "bold red") + to_safe_text(str(error) if isinstance(error, EvolveError) else repr(error))
    )
    return EXIT_BAD_INPUT if isinstance(error, ConfigurationError) else EXIT_FAILED


@contextmanager
def exit_on_error(*, verbose: bool = False) -> Iterator[None]:
    """End the process with a message and an exit code if the block raises an `EvolveError` or is interrupted."""
    try:
        yield
    except EvolveError as error:
        raise SystemExit(report_error(error, verbose=verbose)) from None
    except KeyboardInterrupt:
        raise SystemExit(EXIT_INTERRUPTED) from None
