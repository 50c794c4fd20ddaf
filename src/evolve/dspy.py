"""The DSPy signature and module behind each suggestion, for use in your own DSPy programs."""

from evolve.proposers.llm.signatures import CodeImprovementModule, CodeImprover, code_improvement_desc

__all__ = ["CodeImprovementModule", "CodeImprover", "code_improvement_desc"]
