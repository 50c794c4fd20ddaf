"""Genetic programming over formulas whose values are known on samples. Only this part of the proposer needs NumPy.

None of the user's code runs here. A formula is read into a `Term`, which supports a fixed set of operations.
"""
