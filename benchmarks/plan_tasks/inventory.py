"""A rule for how much to order, with three objectives that conflict. The original scores 1 on each."""

import numpy as np

from evolve import evolve, main_entrypoint


@evolve(goal="How much to order today. Less than one unit is no order")
def rule(stock, mean, spread):
    return mean - 0.2 * stock


RANDOM = np.random.default_rng(0)
MEAN = RANDOM.uniform(5, 30, 30)
SPREAD = MEAN * RANDOM.uniform(0.1, 0.9, 30)
DEMAND = RANDOM.gamma((MEAN / SPREAD) ** 2, SPREAD**2 / MEAN, (15, 30))


def costs(order):
    stock, lost, held, orders = MEAN, 0.0, 0.0, 0
    for demand in DEMAND:
        amount = np.broadcast_to(order(stock, MEAN, SPREAD), MEAN.shape)
        stock = stock + np.where(amount >= 1, amount, 0) - demand
        lost, stock = lost - np.minimum(stock, 0).sum(), np.maximum(stock, 0)
        held, orders = held + stock.sum(), orders + (amount >= 1).sum()
    return np.array([lost, held, orders])


ORIGINAL = costs(lambda stock, mean, spread: mean - 0.2 * stock)


@main_entrypoint(direction="minimize", primary_metric="lost_sales")
def main():
    return dict(zip(["lost_sales", "stock_held", "orders"], (costs(rule) / ORIGINAL).tolist(), strict=True))
