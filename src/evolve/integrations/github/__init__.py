"""Turn a comment on GitHub into a pull request. This needs the `github` extra."""

from evolve.integrations.github.handler import IssueHandler

__all__ = ["IssueHandler"]
