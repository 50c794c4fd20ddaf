"""Contract suites for pytest, one for each plug. Subclass one as `Test...`, and give it the fixture that it names."""

try:
    import pytest
except ImportError as error:
    raise ImportError("evolve.testing needs pytest. Install it with: pip install pytest") from error

pytest.register_assert_rewrite(f"{__name__}.contracts")

from evolve.testing.contracts import (  # noqa: E402
    ExecutorContract,
    ProposerContract,
    ScorerContract,
    StorageContract,
    StrategyContract,
)

__all__ = ["ExecutorContract", "ProposerContract", "ScorerContract", "StorageContract", "StrategyContract"]
