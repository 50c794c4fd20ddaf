"""`python __main__.py` serves jobs on standard input and output. It works where Evolve is not installed."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location

_ROLES = {"serve": "keeper", "child": "child", "probe": "probe"}


def _load_evolve() -> None:
    """Import the `evolve` package that holds this file, without adding its parent folder to `sys.path`."""
    here = os.path.dirname(os.path.realpath(__file__))
    if os.path.realpath(sys.path[0]) == here:
        del sys.path[0]
    spec = spec_from_file_location("evolve", os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["evolve"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["evolve"])


if __name__ == "__main__":
    _load_evolve()
    role, *arguments = sys.argv[1:] or ["serve"]
    import_module(f"evolve.executor.worker.{_ROLES[role]}").main(*arguments)
