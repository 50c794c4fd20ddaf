"""Aider's own environment, which `uv` builds once in the user's cache.

Aider pins every dependency exactly and has no build for Python 3.13, so it cannot live beside Evolve.
"""

import asyncio
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
from uv import find_uv_bin

from evolve.errors import AiderError

VERSION = "0.86.2"
NO_PRICE_DOWNLOAD = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
_BUILD_SECONDS = 900
_SLOW_IMPORTS = "import aider.main, litellm, networkx, numpy, openai.resources"


def folder() -> Path:
    """Return the folder that holds the environment, or will hold it."""
    return platformdirs.user_cache_path("evolve") / f"aider-{VERSION}"


def built_python() -> Path | None:
    """Return the environment's Python, or `None` if the environment has not been built."""
    python = _get_python_path()
    return python if (folder() / "complete").exists() and python.exists() else None


async def build(notify: Callable[[str], None]) -> Path:
    """Build the environment unless it exists, and return its Python. Raises `AiderError` if building fails."""
    if python := built_python():
        return python
    from filelock import AsyncFileLock  # It is slow to import.

    notify(f"Installing Aider {VERSION} into {folder()}. This is done once, and may take a few minutes.")
    try:
        folder().parent.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(f"{folder()}.lock", run_in_executor=False):
            if not built_python():
                base = sys.executable if sys.version_info < (3, 13) else ">=3.10,<3.13"
                await _run_uv("venv", "--clear", "--no-project", "--python", base, str(folder()))
                await _run_uv("pip", "install", "--python", str(_get_python_path()), f"aider-chat=={VERSION}")
                (folder() / "complete").touch()
    except OSError as error:
        raise AiderError(f"Aider could not be installed: {error}.") from error
    return _get_python_path()


async def prepare_command(notify: Callable[[str], None]) -> Path:
    """Return the path of the `aider` command, installing it and compiling its bytecode if needed.

    A sandbox cannot store bytecode, and without it each start is several times slower.
    """
    python = await build(notify)
    if not (compiled := folder() / "compiled").exists():
        notify("Preparing the aider command. This is done once.")
        await _run([str(python), "-I", "-c", _SLOW_IMPORTS], {"PATH": os.defpath, **NO_PRICE_DOWNLOAD})
        with suppress(OSError):
            compiled.touch()
    return python.with_name("aider")


def _get_python_path() -> Path:
    return folder() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


async def _run_uv(*arguments: str) -> None:
    """Run `uv` without the user's API keys, and with pip's package index if one is set."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    if index := environment.get("PIP_INDEX_URL"):  # uv does not read pip's settings.
        environment.setdefault("UV_DEFAULT_INDEX", index)
    await _run([find_uv_bin(), "--quiet", *arguments], environment)


async def _run(arguments: list[str], environment: dict[str, str]) -> None:
    """Run one step of the installation. Raises `AiderError` if it fails or takes too long."""
    process = await asyncio.create_subprocess_exec(
        *arguments,
        cwd=folder().parent,  # Away from the project, whose own uv settings are not meant for this.
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _BUILD_SECONDS)
    except asyncio.TimeoutError:
        raise AiderError(f"Aider could not be installed within {_BUILD_SECONDS} s.") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        raise AiderError(f"Aider could not be installed: {' '.join(output.decode(errors='replace').split())[:400]}")
