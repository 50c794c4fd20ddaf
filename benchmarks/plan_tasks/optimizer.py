"""An optimizer's update rule. The loss is the mean log10 of what is left of three functions after 40 steps."""

import math

from evolve import evolve, main_entrypoint


@evolve(goal="Return the move of one coordinate, and two numbers to remember")
def rule(gradient, mean, square):
    return -0.001 * gradient, mean, square


def rosenbrock(x, y):
    return (1 - x) ** 2 + 100 * (y - x * x) ** 2, 2 * (x - 1) - 400 * x * (y - x * x), 200 * (y - x * x)


def valley(x, y):
    return x * x + 200 * y * y, 2 * x, 400 * y


def booth(x, y):
    a, b = x + 2 * y - 7, 2 * x + y - 5
    return a * a + b * b, 2 * a + 4 * b, 4 * a + 2 * b


def descend(function, x, y):
    first, of_x, of_y = function(x, y)[0], (0.0, 0.0), (0.0, 0.0)
    for _ in range(40):
        _, along_x, along_y = function(x, y)
        (move_x, *of_x), (move_y, *of_y) = rule(along_x, *of_x), rule(along_y, *of_y)
        x, y = x + move_x, y + move_y
    return math.log10(function(x, y)[0] / first + 1e-8)


@main_entrypoint(direction="minimize", primary_metric="loss")
def main():
    return {"loss": (descend(rosenbrock, -1.2, 1.0) + descend(valley, 3.0, 1.0) + descend(booth, -2.0, -1.0)) / 3}
