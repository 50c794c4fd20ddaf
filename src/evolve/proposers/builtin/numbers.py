"""Draws, changes and finds numbers.

The right scale of a number is not known in advance, so every draw spans several powers of ten.
"""

import math
import random
import re

_MAX_SIZE = 1e300
_COMMENT_OR_NUMBER = re.compile(
    r"""
      /\*.*?(?:\*/|\Z) | (?<!\S)(?://|\#(?=\s))[^\n]* | (?<=;)//[^\n]*
    | (?<![\w.%$\\\#])                                # Not the tail of a name, a format, an escape or a colour.
      (?!0\d)                                         # Not octal, nor a part of a date.
      (?P<number>(?:\d{1,18}(?:\.\d{1,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,2})?)
      (?=(?:[fFdDuUlL]{1,3}|_?[fiu](?:8|16|32|64|size))?(?!\w|\.\d))
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)


def draw_number(rng: random.Random, *, low: float, high: float, integer: bool) -> int | float:
    """Draw a number with two significant digits, log-uniformly between the positive bounds `low` and `high`."""
    value = round_to_digits(math.exp(rng.uniform(math.log(low), math.log(high))), 2)
    return max(1, round(value)) if integer or value >= 3 else value


def nudge(value: int | float, rng: random.Random) -> int | float:
    """Return another number of the same type, which may have either sign.

    The step ranges from a tiny share of the number's size to several times that size.
    """
    size = min(abs(value), _MAX_SIZE) or 1
    step = size * 2.5 * _draw_step_share(value, rng)
    if isinstance(value, int):
        return value + (round(step) or (1 if step > 0 else -1))
    return _add_step(value, step)


def rescale(value: int | float, rng: random.Random, *, decades: float = 1.0) -> int | float:
    """Return another number of the same type and sign, at most `decades` powers of ten away.

    This suits a size or a rate, whose sign must not change.
    """
    if value == 0:
        return 1 if isinstance(value, int) else float(draw_number(rng, low=0.01, high=1, integer=False))
    size = min(abs(value), _MAX_SIZE)
    sign = 1 if value > 0 else -1
    step = size * (10 ** (decades * _draw_step_share(value, rng)) - 1)
    if isinstance(value, float):
        return sign * _add_step(size, step)
    integer = max(1, round(size + step))
    if integer == size:
        integer += 1 if step > 0 or integer == 1 else -1
    return sign * integer


def _draw_step_share(value: int | float, rng: random.Random) -> float:
    """Draw a signed share of the largest step. A float sometimes gets a tiny one, to refine its last digits."""
    fine = isinstance(value, float) and rng.random() < 0.25
    return rng.choice((-1, 1)) * 10 ** (rng.uniform(-4, -2) if fine else rng.uniform(-2, 0))


def _add_step(value: float, step: float) -> float:
    """Add a step to a value. Digits finer than the step are dropped, so that numbers stay short."""
    digits = math.log10(abs(value / step)) if value and step else 0
    return round_to_digits(value + step, 2 + max(0, round(digits)))


def round_to_digits(value: float, digits: int) -> float:
    """Round a number to this many significant digits."""
    return float(f"{value:.{digits}g}")


def find_numbers(text: str) -> list[tuple[int, int, int | float]]:
    """Return the start, end and value of each number outside the comments of a text in any language.

    A minus sign is not taken as part of a number.
    """
    return [
        (match.start(), match.end(), int(digits) if digits.isdigit() else float(digits))
        for match in _COMMENT_OR_NUMBER.finditer(text)
        if (digits := match["number"])
    ]
