"""Talking to a model: where it is, the one client, and reading what it says."""
