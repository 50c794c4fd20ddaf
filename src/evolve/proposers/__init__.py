"""Proposers write the new code that a run tries. Subclass `Proposer` to add your own."""

from evolve.proposers.base import Proposal, ProposalRequest, Proposer

__all__ = ["Proposal", "ProposalRequest", "Proposer"]
