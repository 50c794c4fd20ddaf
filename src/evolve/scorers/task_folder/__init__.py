"""Scores a task that was written for OpenEvolve, ShinkaEvolve or SkyDiscover, with its own evaluator."""
