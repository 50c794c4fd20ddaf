"""Two formulas that are fitted at once, from one start."""

import math

from evolve import evolve, main_entrypoint


@evolve(goal="Fit")
def wave(x):
    return 0.5 * x


@evolve(goal="Fit")
def bump(x):
    return 0.2 * x + 0.1


def error(function, truth):
    return math.sqrt(sum((function(n / 10) - truth(n / 10)) ** 2 for n in range(1, 41)) / 40)


@main_entrypoint(direction="minimize", primary_metric="loss")
def main():
    one, two = error(wave, lambda x: math.sin(2 * x) + x / 3), error(bump, lambda x: x * x * math.exp(-x))
    return {"loss": one + two, "wave": one, "bump": two}
