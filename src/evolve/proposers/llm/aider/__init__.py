"""Aider, which applies a model's edits from an environment of its own."""
