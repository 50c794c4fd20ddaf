"""Finds a model's endpoint, sends it requests, and parses its replies."""
