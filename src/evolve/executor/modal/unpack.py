"""The last step of the image's build: `python unpack.py MANIFEST`, as root, with the standard library only.

It adds what an upload cannot carry, runs `setup`, and leaves all of it readable to everyone and writable to root.
"""

import compileall
import json
import os
import shutil
import site
import stat
import subprocess
import sys
from typing import Any

_SETUP_SECONDS = 3600


def main(manifest: str) -> None:
    """Put the uploaded files in place as the manifest describes, and run `setup`."""
    with open(manifest, encoding="utf-8") as file:
        plan = json.load(file)
    root, top = plan["root"], os.path.dirname(manifest)
    if any((folder + "/").startswith(root.rstrip("/") + "/") for folder in (top, sys.prefix, "/usr/bin")):
        sys.exit(f"The project's path, {root}, is one that the image needs. Move the project, or set `mount_dir`.")
    _make_folders_and_links(plan["folders"], plan["links"])
    _clear(root)
    if os.path.isdir(plan["outside"]):
        _link_into_place(plan["outside"], "/", root)
    with open(os.path.join(site.getsitepackages()[0], "evolve.pth"), "w", encoding="utf-8") as file:
        file.writelines(f"{path}\n" for path in plan["site_paths"])
    compileall.compile_dir(plan["library"], quiet=2)
    if plan["setup"]:
        _run_setup(plan)
    _make_readable(top)
    for folder in (os.path.dirname(root), sys.prefix, sys.base_prefix):  # Any of them may be under /root.
        _make_reachable(folder)


def _make_reachable(folder: str) -> None:
    """Let every user list and enter `folder` and the folders above it."""
    while folder != "/":
        if (mode := os.stat(folder).st_mode) & 0o055 != 0o055:
            os.chmod(folder, mode | 0o055)
        folder = os.path.dirname(folder)


def _make_folders_and_links(folders: list[str], links: dict[str, str]) -> None:
    """Create the empty folders and the links, which an upload cannot carry."""
    for folder in (*folders, *map(os.path.dirname, links)):
        os.makedirs(folder, exist_ok=True)
    for path, target in links.items():
        os.symlink(target, path)


def _clear(root: str) -> None:
    """Remove whatever is at the project's path.

    The worker keeps its view there, and a user's own image may hold an older copy of the project.
    """
    if os.path.islink(root):
        os.unlink(root)
    elif os.path.isdir(root):
        shutil.rmtree(root)
    os.makedirs(os.path.dirname(root), exist_ok=True)


def _link_into_place(source: str, place: str, root: str) -> None:
    """Link each entry of `source` into `place`, merging with the folders that exist there."""
    for name in os.listdir(source):
        entry, path = os.path.join(source, name), os.path.join(place, name)
        if os.path.isdir(entry) and os.path.isdir(path):
            _make_reachable(path)
            _link_into_place(entry, path, root)
        elif not os.path.lexists(path) and path != root:
            os.symlink(entry, path)


def _run_setup(plan: dict[str, Any]) -> None:
    """Run the `setup` commands with the project at the view's path, since builds write that path into their output."""
    shutil.move(plan["project"], plan["root"])
    env = {**os.environ, "HOME": plan["home"], "PYTHONPATH": os.pathsep.join(plan["import_paths"])}
    for line in plan["setup"]:
        print(f"Running `setup` ({line})", flush=True)
        try:
            subprocess.run(line, shell=True, cwd=plan["root"], env=env, timeout=_SETUP_SECONDS, check=True)
        except subprocess.SubprocessError as error:
            sys.exit(f"Running `setup` failed. {error}")
    shutil.move(plan["root"], plan["project"])


def _make_readable(top: str) -> None:
    """Make everything under `top` readable to all users, and writable only to its owner."""
    for folder, _, names in os.walk(top):
        for path in (folder, *(os.path.join(folder, name) for name in names)):
            status = os.lstat(path)
            mode = status.st_mode & 0o700 | (0o055 if status.st_mode & 0o100 else 0o044)
            # Any change copies the whole file into this layer.
            if not stat.S_ISLNK(status.st_mode) and mode != stat.S_IMODE(status.st_mode):
                os.chmod(path, mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
