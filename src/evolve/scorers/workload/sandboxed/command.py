"""Runs the user's command, and collects its time and its output."""

import compileall
import hashlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import source_from_cache
from pathlib import Path

from evolve.scorers.function.sandboxed.messages import RefusalError, ScoringRequest, Secrets
from evolve.scorers.workload.sandboxed.messages import PRINTED, ProgramRun

_STARTUP = "EVOLVE_STARTUP_FOLDERS"
_OUTPUT_SHOWN = 1500
_LINES_KEPT, _FILES_KEPT, _LONGEST_LINE = 300, 20, 300
"""Past these limits, output is compared by its digest."""


def list_startup_folders() -> list[str]:
    """Return the folders on `PYTHONPATH` whose `sitecustomize` is Evolve's own."""
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    outside = (folder for folder in folders if not Path(folder).is_relative_to(os.getcwd()))
    return [folder for folder in outside if os.path.isfile(f"{folder}/sitecustomize.py")]


def run_command(request: ScoringRequest, variables: Mapping[str, str] = {}) -> tuple[float, bytes]:
    """Run the command, and return its seconds and its standard output. Raises `RefusalError` if it fails."""
    # A command that sets its own `PYTHONPATH` must still get the profiler, and the sandbox's copy of the project.
    folders = os.pathsep.join(list_startup_folders())
    command = re.sub(r"\bPYTHONPATH=", rf"\g<0>${_STARTUP}:", request.workload) if folders else request.workload
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        code = subprocess.call(
            ["/bin/sh", "-c", command],
            cwd=request.cwd,
            env={**os.environ, **variables, _STARTUP: folders},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        printed = output.read()
        if code:
            tail = (printed + errors.read())[-_OUTPUT_SHOWN:].decode(errors="replace").strip()
            raise RefusalError(f"The workload `{request.workload}` exited with {code}.\n{tail}".strip())
    return seconds, printed


def observe_command(request: ScoringRequest, modules: Sequence[str] | None) -> ProgramRun:
    """Run the command once, and return its time, what it printed and the files that it wrote.

    The `modules` are compiled first, as they are on a user's machine from the second run on.
    """
    for path in modules or ():
        compileall.compile_file(path, quiet=2)
    before = dict(_list_files())
    seconds, printed = run_command(request, {"PYTHONDONTWRITEBYTECODE": ""} if modules is None else {})
    written = sorted(path for path, state in _list_files() if before.get(path) != state)
    compiled = [path for path in written if "__pycache__" in path]
    files = [path for path in written if path not in compiled and not re.search(r"(^|/)\.\w+_cache/", path)]
    secrets = Secrets(request.secrets)
    outputs = {path: _split_lines(Path(path).read_bytes(), secrets) for path in files[:_FILES_KEPT]}
    if others := files[_FILES_KEPT:]:
        outputs["its other files"] = (_digest(b"".join(_digest(Path(path).read_bytes()).encode() for path in others)),)
    return ProgramRun(
        seconds=seconds,
        outputs={PRINTED: _split_lines(printed, secrets), **outputs},
        modules=tuple(source_from_cache(path) for path in compiled if re.search(r"/[^./]+\.[^./]+-\d+\.pyc$", path)),
    )


def _list_files() -> Iterator[tuple[str, tuple[int, int]]]:
    for folder, _, names in os.walk("."):
        for path in (os.path.normpath(os.path.join(folder, name)) for name in names):
            if os.path.isfile(path):
                status = os.stat(path)
                yield path, (status.st_size, status.st_mtime_ns)


def _split_lines(content: bytes, secrets: Secrets) -> tuple[str, ...]:
    """Return the first and the last lines, with a digest for those between and for the end of a long line."""
    if b"\0" in content:
        return (_digest(content),)
    lines = content.split(b"\n")
    if len(lines) > 2 * _LINES_KEPT:
        lines[_LINES_KEPT:-_LINES_KEPT] = [_digest(b"\n".join(lines[_LINES_KEPT:-_LINES_KEPT])).encode()]
    return tuple(
        secrets.redact(line[:_LONGEST_LINE].decode(errors="backslashreplace"))
        + (_digest(line[_LONGEST_LINE:]) if len(line) > _LONGEST_LINE else "")
        for line in lines
    )


def _digest(content: bytes) -> str:
    """Return a digest without digits, since a comparison may overlook a line's numbers."""
    letters = hashlib.sha256(content).hexdigest()[:20].translate(str.maketrans("0123456789", "ghijklmnop"))
    return f"[digest {letters}]"
