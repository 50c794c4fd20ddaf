"""Runs workers without copying the large folders of a project, for as long as that makes no difference."""
