"""The proposer that asks a model."""

from evolve.proposers.llm.router import ModelRouter
from evolve.proposers.model.lessons import Lessons
from evolve.proposers.model.prompt import PromptBuilder
from evolve.proposers.model.proposer import ModelProposer

__all__ = ["Lessons", "ModelProposer", "ModelRouter", "PromptBuilder"]
