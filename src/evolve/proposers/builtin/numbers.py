"""Draws and changes numbers, also in text of an unknown language.

No scale is known in advance, so every draw spans several.
"""

import math
import random
import re

from evolve.proposers.builtin.expression import Edit

_LARGEST = 1e300


def draw(rng: random.Random, *, low: float, high: float, whole: bool) -> int | float:
    """A positive number of two digits, as likely in any decade from `low` to `high` as in another."""
    value = rounded(math.exp(rng.uniform(math.log(low), math.log(high))), 2)
    return max(1, round(value)) if whole or value >= 3 else value


def nudge(value: int | float, rng: random.Random) -> int | float:
    """Another number of the same type and either sign, from a hair to several times its size away."""
    step = (min(abs(value), _LARGEST) or 1) * 2.5 * _fraction(value, rng)
    if isinstance(value, int):
        return value + (round(step) or (1 if step > 0 else -1))
    return _move(value, step)


def rescale(value: int | float, rng: random.Random, *, reach: float = 1.0) -> int | float:
    """Another number of the same type and sign, as a size or a rate must be, within `reach` decades of it."""
    if value == 0:
        return 1 if isinstance(value, int) else float(draw(rng, low=0.01, high=1, whole=False))
    size, sign = min(abs(value), _LARGEST), 1 if value > 0 else -1
    step = size * (10 ** (reach * _fraction(value, rng)) - 1)
    if isinstance(value, float):
        return sign * _move(size, step)
    whole = max(1, round(size + step))
    if whole == size:
        whole += 1 if step > 0 or whole == 1 else -1
    return sign * whole


def _fraction(value: int | float, rng: random.Random) -> float:
    """A share of the largest step, up or down. A float sometimes gets a very small one, to settle its last digits."""
    fine = isinstance(value, float) and rng.random() < 0.25
    return rng.choice((-1, 1)) * 10 ** (rng.uniform(-4, -2) if fine else rng.uniform(-2, 0))


def _move(value: float, step: float) -> float:
    """Only the digits that the step reaches are kept, so that numbers stay short."""
    digits = math.log10(abs(value / step)) if value and step else 0
    return rounded(value + step, 2 + max(0, round(digits)))


def rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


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


class TextMutator:
    """The numbers of a text, outside its comments."""

    def __init__(self, text: str) -> None:
        self._numbers = [found for found in _COMMENT_OR_NUMBER.finditer(text) if found["number"]]

    def __len__(self) -> int:
        return len(self._numbers)

    def mutate(self, rng: random.Random) -> Edit:
        """Whole numbers stay whole and signs stay, since types are unknown and `a-1` must not become `a--1`."""
        found = rng.choice(self._numbers)
        old = found["number"]
        new = repr(rescale(int(old) if old.isdigit() else float(old), rng))
        return Edit(found.start(), found.end(), new, f"change {old} to {new}")
