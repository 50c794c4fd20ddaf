"""A controller for a loaded spring with a slow motor. The loss is the log10 of its time-weighted absolute error."""

import math

from evolve import evolve, main_entrypoint


@evolve(goal="Return the force, and two numbers to remember")
def rule(error, total, last):
    return 1.0 * error, total, last


def follow(load):
    position, speed, force, memory, cost = 0.0, 0.0, 0.0, (0.0, 0.0), 0.0
    for step in range(1, 101):
        wanted, *memory = rule(1 - position, *memory)
        force += 0.5 * (max(-10.0, min(10.0, wanted)) - force)
        speed += 0.1 * (force - position - 0.4 * speed - load)
        position += 0.1 * speed
        cost += step * abs(1 - position) / 5050
    return cost


@main_entrypoint(direction="minimize", primary_metric="loss")
def main():
    return {"loss": math.log10((follow(0.0) + follow(1.0)) / 2 + 1e-6)}
