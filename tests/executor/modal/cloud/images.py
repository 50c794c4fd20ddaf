"""Builds an image from the Dockerfile commands and the uploads that the client sent."""

import asyncio
import json
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from uv import find_uv_bin

from . import containers, index

_FROM_THE_SYSTEM = ("RUN apt-get ", "RUN pip install --upgrade ", "RUN echo 'debconf ", "CMD ")
"""`debian_slim` adds compilers and installers with these. The stand-in lends this machine's."""
_UV = """#!/bin/sh
# Compiling all of SciPy takes longer than the tests that use it.
for each do shift; [ "$each" = --compile-bytecode ] || set -- "$@" "$each"; done
exec /.tools/uv "$@" --no-index --find-links /.index --cache-dir /.cache --link-mode copy
"""


class BuildError(Exception):
    pass


@dataclass
class Image:
    commands: list[str]
    layers: list[Path] = field(default_factory=list)
    entrypoint: list[str] = field(default_factory=list)
    """Modal puts it before a sandbox's command."""
    log: str = ""
    failure: str = ""
    building: asyncio.Task | None = None


class Builder:
    def __init__(self, folder):
        self.index = folder / "index"
        self.registry = {}
        """For each tag beside Python's own, the commands that make its image from that one."""
        self._folder = folder
        self._shared = {"/.index": self.index, "/.cache": folder / "uv-cache", "/.tools": Path(find_uv_bin()).parent}
        for each in self._shared.values():
            each.mkdir(exist_ok=True)
        self._python = folder / "python"
        containers.make_system(self._python)
        containers.make_python(self._python)
        self._made = 0

    async def build(self, image, base, context, env):
        """`context` gives the file that holds each uploaded path, and its mode."""
        try:
            for command in image.commands:
                image.log += f"=> {command}\n"
                await self._step(image, command, base, context, env)
        except BuildError as error:
            image.failure = str(error)

    async def _step(self, image, command, base, context, env):
        verb, _, rest = command.partition(" ")
        if command == "FROM base":
            image.layers += base.layers
            image.entrypoint = base.entrypoint
        elif verb == "FROM":
            if not re.match(rf"python:3\.{sys.version_info.minor}[.-]", rest) and rest not in self.registry:
                raise BuildError(f"manifest unknown: {rest}")
            image.layers.append(self._python)
            for line in self.registry.get(rest, ()):
                await self._step(image, line, base, context, {})
        elif command.startswith(_FROM_THE_SYSTEM) and not base:
            return
        elif re.fullmatch(r"COPY --from=\S+/uv:\S+ /uv \S+", command):
            (script := self._new_folder() / "uv").write_text(_UV)
            self._copy(image, {command.split()[-1]: (script, 0o755)})
        elif command == "COPY . /":
            await asyncio.to_thread(self._copy, image, context)
        elif verb == "ENTRYPOINT":
            image.entrypoint = json.loads(rest)
        elif verb == "RUN":
            await self._run(image, rest, env)
        else:
            raise BuildError(f"The stand-in does not know {command}")

    def _copy(self, image, files):
        image.layers.append(layer := self._new_folder())
        for path, (source, mode) in files.items():
            (copy := layer / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            copy.chmod(mode)

    async def _run(self, image, line, env):
        installs = line.startswith("/.uv/uv ")
        if installs:
            await asyncio.to_thread(index.stock, self.index, line)
        folder, shared = self._new_folder(), self._shared if installs else {}
        process = await asyncio.create_subprocess_exec(
            *containers.command(image.layers, folder, ["sh", "-c", line], network=not installs, shared=shared),
            env=containers.ENV | env,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        image.log += (await process.communicate())[0].removeprefix(containers.STARTED).decode(errors="replace")
        if process.returncode:
            raise BuildError(f"failed to run builder command {shlex.quote(line)}: exit status {process.returncode}")
        image.layers.append(folder / "files")

    def _new_folder(self):
        self._made += 1
        (folder := self._folder / str(self._made)).mkdir()
        return folder
