"""Scores a program by a command that prints its metrics."""
