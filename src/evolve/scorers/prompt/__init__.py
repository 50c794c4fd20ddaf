"""Scores a prompt against examples."""
