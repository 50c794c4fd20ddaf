"""`evolve design`: a model drafts a scoring script, and the sandbox validates it."""
