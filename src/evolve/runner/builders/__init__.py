"""Turns settings into the parts of a run."""
