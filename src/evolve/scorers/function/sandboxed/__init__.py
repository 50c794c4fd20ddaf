"""Scores code that has no scorer. All of it runs inside the sandbox; the coordinator imports only `order`."""
