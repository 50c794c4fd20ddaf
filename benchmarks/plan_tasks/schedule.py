"""A rule for a machine's next job, with three objectives that conflict. The original scores 1 on each."""

import numpy as np

from evolve import evolve, main_entrypoint


@evolve(goal="The job with the highest priority runs first")
def rule(weight, duration, due):
    return weight


RANDOM = np.random.default_rng(0)
DURATION, WEIGHT = RANDOM.uniform(1, 20, (30, 15)), RANDOM.uniform(1, 10, (30, 15))
DUE = RANDOM.uniform(0.2, 0.9, (30, 15)) * DURATION.sum(axis=1, keepdims=True)


def costs(priority):
    order = np.argsort(-np.broadcast_to(priority, DUE.shape), axis=1, kind="stable")
    duration, weight, due = (np.take_along_axis(each, order, axis=1) for each in (DURATION, WEIGHT, DUE))
    done = duration.cumsum(axis=1)
    return np.array([(weight * done).mean(), (done - due).max(axis=1).mean(), (done > due).mean()])


ORIGINAL = costs(WEIGHT)


@main_entrypoint(direction="minimize", primary_metric="waiting")
def main():
    shares = costs(rule(WEIGHT, DURATION, DUE)) / ORIGINAL
    return dict(zip(["waiting", "worst_delay", "late_jobs"], shares.tolist(), strict=True))
