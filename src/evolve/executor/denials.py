"""Explains a failure that the sandbox caused, and names the setting that would allow the denied action.

It reads the error's text, outside the sandbox. The denied call may have come from a subprocess, and inside the sandbox
a hidden file looks like one that does not exist.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from evolve.executor.base import SandboxSettings
from evolve.program import Evaluation
from evolve.source.project import Project

HIDDEN_GPUS = "The sandbox hides GPUs. List the ones to use in `gpus`."

_NETWORK = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|nodename nor servname|Could not resolve host"
    r"|Connection refused|Address family not supported|gaierror|urlopen error|ConnectError|NewConnectionError"
    r"|(?:\.connect|socket)\(.*\n(?:.*\n)?PermissionError"
)
_GPU = re.compile(r"no CUDA(?:-capable)? (?:GPUs|device)|no NVIDIA driver|CUDA_ERROR_NO_DEVICE|No HIP GPUs", re.I)
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]{2,}\b")
_VARIABLE_ERROR = re.compile(r"^KeyError|environment variable|is not set", re.I)
_PATH_ERROR = re.compile(r"No such file|not found|does not exist|Permission denied|Read-only file|not permitted")
_PATH = re.compile(r"'([^']+)'|\"([^\"]+)\"|(?:^|: )([^:'\"]+?)(?=: [A-Z]|:? not found)")
_WRITE = re.compile(r"Read-only file|open\(.*['\"][wax]b?\+?['\"]|\.write|\.save|\.to_|mkdir|makedirs")
_LINES_READ = 12


def explain_denial(evaluation: Evaluation, project: Project, settings: SandboxSettings) -> str | None:
    """Return advice for the user if the sandbox seems to have caused this failure, and otherwise `None`."""
    error = evaluation.error or ""
    lines = error.splitlines()[-_LINES_READ:]
    if "CalledProcessError" in error or "exited" in error:
        lines = evaluation.output.splitlines()[-_LINES_READ:] + lines
    text = "\n".join(lines)
    if not settings.network and _NETWORK.search(text):
        return "The sandbox denies the network. Set `network` to true to allow it."
    if not settings.gpus and _GPU.search(text):
        return HIDDEN_GPUS
    for line in reversed(lines):
        for name in _VARIABLE.findall(line) if _VARIABLE_ERROR.search(line) else ():
            if name not in settings.env and (name in os.environ or "environ" in text):
                return f"The sandbox hides environment variables. Add {name} to `pass_env` to pass it in."
        for found in _PATH.finditer(line) if _PATH_ERROR.search(line) else ():
            if remedy := _explain_path(found[found.lastindex or 0], bool(_WRITE.search(text)), project):
                return remedy
    return None


def _explain_path(named: str, writing: bool, project: Project) -> str | None:
    """Return advice if the sandbox hides the path `named`, or forbids writing to it."""
    snapshot = project.snapshot
    program = shutil.which(named) if os.sep not in named else None
    if program and not program.startswith(("/usr/", "/bin/", "/sbin/", sys.prefix)):
        return f"The sandbox hides {program}. Add it, and the folders that it needs, to `read_paths`."
    # An error shows paths under the project relative to its top, and others as the script gave them.
    for base in (snapshot.root / project.command.cwd, snapshot.root):
        path = Path(os.path.normpath(base / named))
        relative = path.relative_to(snapshot.root).as_posix() if path.is_relative_to(snapshot.root) else None
        if writing and relative in snapshot.linked:
            return f"{relative} is large, so the sandbox has it read-only. Write to another file."
        if writing and (relative is None or os.path.isabs(named)):
            return "The sandbox allows writing only to the project, by a relative path, and to the folder in TMPDIR."
        if not os.path.exists(path):
            continue
        if relative is None or not Path(os.path.realpath(path)).is_relative_to(snapshot.root):
            return f"The sandbox hides files outside the project. Add {os.path.realpath(path)} to `read_paths`."
        if not snapshot.copy.has(relative):
            real = path.resolve().relative_to(snapshot.root).as_posix()
            return (
                f"{real} is left out of the sandbox, as a secret or by `exclude`. "
                "Add it to `read_paths`, or pass variables with `pass_env`."
            )
        if os.path.isabs(named):
            return f"The sandbox has a copy of the project. Use a relative path for {relative}, or `read_paths`."
    return None
