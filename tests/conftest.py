import asyncio
import gc
import os
import signal

import psutil
import pytest
from hypothesis import settings
from people import KEY, User
from scripted import serving

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")

# A shell's background job starts with Ctrl-C ignored, and would hand that on to every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Start one worker more than there are cores, since the tests wait for a third of their time."""
    return psutil.cpu_count() + 1


def pytest_collection_finish():
    """Spare each later collection of garbage the modules that the tests have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_real_accounts(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("EVOLVE_", "MODAL_")) or name.endswith(("_API_KEY", "_API_BASE", "_BASE_URL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MODAL_CONFIG_PATH", os.devnull)


@pytest.fixture
def user(tmp_path, monkeypatch):
    made = User(tmp_path / "thé project")
    monkeypatch.chdir(made.folder)
    return made


@pytest.fixture
def model(monkeypatch):
    """A scripted model, which the environment points at.

    In this process Aider starts only when a reply needs it, since starting it ahead is a third of a small run's work.
    """
    monkeypatch.setattr("evolve.proposers.llm.aider.client.Aider.start", lambda aider: asyncio.sleep(0))
    with serving() as server:
        monkeypatch.setenv("EVOLVE_EXECUTOR", "local")
        monkeypatch.setenv("EVOLVE_MODEL", "scripted")
        monkeypatch.setenv("EVOLVE_API_BASE", server.url)
        monkeypatch.setenv("EVOLVE_API_KEY", KEY)
        yield server


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("evolve.proposers.llm.client.FIRST_WAIT", 0.001)
    monkeypatch.setattr("evolve.proposers.llm.client.LONGEST_WAIT", 0.01)
    monkeypatch.setattr("evolve.proposers.llm.client.OUTAGE_SECONDS", 0.2)
