"""Scores functions that have no scorer, by comparing them with the original."""
