"""Sets up Python's garbage collector for a process that only runs a command of Evolve's."""

import atexit
import gc


def collect_less_often() -> None:
    """Collect less often, and not at exit. Nearly all objects belong to modules, and are never garbage."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
