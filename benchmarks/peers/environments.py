"""An environment for each peer, built on first use, and the network namespace in which the peers run."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import platformdirs
from uv import find_uv_bin

from evolve.proposers.llm.aider import environment

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "executor"))

import loopback_only

PACKAGES = {
    "openevolve": ["openevolve==0.4.1"],
    "shinka": ["shinka-evolve==0.0.7"],
    "gepa": ["gepa==0.1.4", "litellm==1.91.5", "cloudpickle==3.1.3", "tqdm"],  # Its `full` extra, less the trackers.
}


def add_option(parser):
    default = platformdirs.user_cache_path("evolve") / "peers"
    parser.add_argument("--environments", type=Path, default=default, help="where the peers are installed")


def python_of(peer, environments):
    folder = environments.resolve() / PACKAGES[peer][0].replace("==", "-")
    python = folder / "bin" / "python"
    if not (folder / "complete").exists():
        print(f"Installing {peer} into {folder}.", file=sys.stderr)
        uv = [find_uv_bin(), "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--no-project", "--python", sys.executable, folder], check=True)
        install = ["pip", "install", "--compile-bytecode", "--python", python, *PACKAGES[peer]]
        subprocess.run([*uv, *install], cwd=folder, check=True)
        (folder / "complete").touch()
    return python


def go_offline(tools, environments):
    """Install what the tools need, then start this command again where there is no network but loopback."""
    if loopback_only.is_inside():
        return
    for tool in tools:
        if tool == "evolve":
            asyncio.run(environment.build(print))
        else:
            python_of(tool, environments)
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    env["XDG_CACHE_HOME"] = str(platformdirs.user_cache_path())  # HOME is about to change.
    os.execve(sys.executable, [sys.executable, loopback_only.__file__, sys.executable, *sys.argv], env)


def openevolve_command(folder, environments, config):
    """OpenEvolve's own command line, for the `program.py` and `evaluator.py` in the folder."""
    (folder / "config.yaml").write_text(json.dumps({"language": "python", "log_level": "WARNING", **config}))
    command = python_of("openevolve", environments).with_name("openevolve-run")
    return [command, "program.py", "evaluator.py", "--config", "config.yaml", "--output", "output"]
